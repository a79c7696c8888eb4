{{/* Takes (list ROOT COMPONENT). app.kubernetes.io/name is left to KubeRay, whose Service selects by it. */}}
{{- define "firedamp.selector" -}}
app.kubernetes.io/part-of: firedamp
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list ROOT COMPONENT). */}}
{{- define "firedamp.labels" -}}
{{ include "firedamp.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/*
A pod template, with what every pod of the chart shares. Takes a dict:
  root, component
  labels      beside the common ones. A pod that is not the lab's is the tester's, which no fault may touch
  account     a service account, whose token is then mounted
  container   its own fields, and init those of an init container
  spec        more fields of the pod
*/}}
{{- define "firedamp.pod" -}}
{{- $values := .root.Values -}}
{{- $labels := merge (include "firedamp.selector" (list .root .component) | fromYaml) (.labels | default dict) -}}
{{- if not (hasKey $labels "firedamp/lab") }}{{ $_ := set $labels "firedamp/tester" "true" }}{{ end -}}
{{- $spec := deepCopy (.spec | default dict) -}}
{{- $_ := set $spec "volumes" (concat (list (dict "name" "tmp" "emptyDir" dict)) ($spec.volumes | default list) $values.extraVolumes) -}}
{{- range $key, $value := dict "serviceAccountName" .account "imagePullSecrets" $values.image.pullSecrets -}}
  {{- if $value }}{{ $_ := set $spec $key $value }}{{ end -}}
{{- end -}}
{{- range $key, $value := pick $values "nodeSelector" "tolerations" "hostAliases" "priorityClassName" -}}
  {{- if $value }}{{ $_ := set $spec $key $value }}{{ end -}}
{{- end -}}
metadata:
  labels: {{- toYaml (merge $labels $values.podLabels) | nindent 4 }}
  {{- with merge (.annotations | default dict) $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: {{ not (empty .account) }}
  enableServiceLinks: false
  {{- /* So that no process of ours is PID 1, which must reap orphans and ignores signals that it doesn't handle. */}}
  shareProcessNamespace: true
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with .init }}
  initContainers:
    - {{ include "firedamp.container" (list $.root .) | indent 6 | trim }}
  {{- end }}
  containers:
    - {{ include "firedamp.container" (list .root .container) | indent 6 | trim }}
  {{- toYaml $spec | nindent 2 }}
{{- end }}

{{/* Takes (list ROOT FIELDS). */}}
{{- define "firedamp.container" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $own := last . -}}
name: {{ $own.name }}
image: {{ printf "%s:%v" $values.image.repository ($values.image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
securityContext: {{- toYaml $values.securityContext | nindent 2 }}
env:
  - {name: HOME, value: /tmp}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  {{- with concat ($own.env | default list) $values.extraEnv }}{{ toYaml . | nindent 2 }}{{ end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- with concat ($own.volumeMounts | default list) $values.extraVolumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{ omit $own "name" "env" "volumeMounts" | toYaml }}
{{- end }}

{{/* What each node of the KubeRay cluster needs, the run's pod among them. */}}
{{- define "firedamp.rayNode" -}}
env:
  - {name: RAY_AUTH_MODE, value: token}
  - name: RAY_AUTH_TOKEN
    valueFrom:
      secretKeyRef:
        name: {{ .Values.ray.kuberay.tokenSecret | default (printf "%s-ray" (include "firedamp.name" .)) | quote }}
        key: auth_token
  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
  - {name: RAY_worker_niceness, value: "0"}
volumeMounts:
  # With this file in its home, Ray asks no cloud metadata service.
  - {name: scripts, mountPath: /tmp/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml, readOnly: true}
{{- end }}
