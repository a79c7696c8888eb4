{{- $s := include "firedamp.settings" . | fromJson -}}

{{- /* What it takes to scale a workload, and to keep the journal of that. */ -}}
{{- define "firedamp.scaleRules" -}}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ .journal }}], verbs: [get, patch]}
- {apiGroups: [apps], resources: [deployments/scale, statefulsets/scale], verbs: [get, patch]}
{{- range .target.kubernetes.pods }}
{{- with .workload }}
- apiGroups: [{{ .api_version | default "apps/v1" | dir | trimPrefix "." | quote }}]
  resources: [{{ printf "%s/scale" (required "a workload needs its resource" .resource) | quote }}]
  resourceNames: [{{ required "a workload needs its name" .name | quote }}]
  verbs: [get, patch]
{{- end }}
{{- end }}
{{- end }}

{{- define "firedamp.runRules" -}}
{{- $s := include "firedamp.settings" . | fromJson -}}
{{- if $s.target.kubernetes }}
- {apiGroups: [""], resources: [pods], verbs: [get, list]}
{{- end }}
{{- if $s.guarded }}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [apps], resources: [replicasets], verbs: [get]}
{{ include "firedamp.scaleRules" $s }}
{{- end }}
{{- if .Values.chaos.exec }}
- {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
{{- end }}
{{- with .Values.chaos.extraRules }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- $accounts := dict -}}
{{- if $s.namespace }}{{ $_ := set $accounts "run" (include "firedamp.runRules" .) }}{{ end -}}
{{- if $s.guarded }}{{ $_ := set $accounts "guardian" (include "firedamp.scaleRules" $s) }}{{ end -}}
{{- range $component, $rules := $accounts }}
{{- $suffix := eq $component "run" | ternary "" "-guardian" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $s.name }}{{ $suffix }}
  labels: {{- include "firedamp.labels" (list $ $component) | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $s.grant }}{{ $suffix }}
  namespace: {{ quote $s.namespace }}
  labels: {{- include "firedamp.labels" (list $ $component) | nindent 4 }}
rules: {{- trim $rules | default "[]" | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $s.grant }}{{ $suffix }}
  namespace: {{ quote $s.namespace }}
  labels: {{- include "firedamp.labels" (list $ $component) | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $s.grant }}{{ $suffix }}}
subjects: [{kind: ServiceAccount, name: {{ $s.name }}{{ $suffix }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
