{{- $s := include "firedamp.settings" . | fromJson -}}

{{- define "firedamp.labContainer" -}}
{{- $lab := .root.Values.lab -}}
name: lab
command: [firedamp]
args:
  - lab
  - --role={{ .role }}
  - --host=$(POD_IP)
  - --port=8000
  {{- if ne .role "router" }}
  - --router={{ .url }}
  {{- end }}
  - --context-tokens={{ int $lab.contextTokens }}
  - --prefill-tokens-per-s={{ int $lab.prefillTokensPerSecond }}
  {{- range $lab.defects }}
  - {{ printf "--defect=%s" . | quote }}
  {{- end }}
  {{- range $lab.args }}
  - {{ quote . }}
  {{- end }}
ports: [{name: http, containerPort: 8000}]
readinessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 1
  timeoutSeconds: 3
resources: {{- toYaml $lab.resources | nindent 2 }}
{{- end }}

{{- if $s.lab }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $s.name }}-lab
  labels: {{- include "firedamp.labels" (list . "lab-router") | nindent 4 }}
spec:
  {{- with .Values.lab.clusterIP }}
  clusterIP: {{ . }}
  {{- end }}
  selector: {{- include "firedamp.selector" (list . "lab-router") | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
{{- range $role, $replicas := dict "router" 1 "prefill" .Values.lab.prefill "decode" .Values.lab.decode }}
{{- $component := printf "lab-%s" $role }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $s.name }}-{{ $component }}
  labels: {{- include "firedamp.labels" (list $ $component) | nindent 4 }}
spec:
  replicas: {{ int $replicas }}
  selector:
    matchLabels: {{- include "firedamp.selector" (list $ $component) | nindent 6 }}
  template: {{- include "firedamp.pod" (dict
    "root" $ "component" $component
    "labels" (dict "firedamp/lab" $s.name "firedamp/role" $role)
    "container" (include "firedamp.labContainer" (dict "root" $ "role" $role "url" $s.target.url) | fromYaml)) | nindent 4 }}
{{- end }}
{{- end }}
