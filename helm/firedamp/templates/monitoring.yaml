{{- $s := include "firedamp.settings" . | fromJson -}}
{{- $labels := include "firedamp.labels" (list . "metrics") | fromYaml -}}
{{- if $s.metrics }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $s.name }}-metrics
  labels:
    {{- toYaml $labels | nindent 4 }}
    {{- /* The alert rules expect a target of the job firedamp-watch to be always there. */}}
    firedamp/job: {{ eq .Values.mode "watch" | ternary "firedamp-watch" "firedamp" }}
spec:
  clusterIP: None
  {{- /* A run that is told to stop still waits for its last scrape. */}}
  publishNotReadyAddresses: true
  selector: {{- include "firedamp.selector" (list . "run") | nindent 4 }}
  ports: [{name: metrics, port: 9464, targetPort: metrics}]
{{- end }}

{{- if and $s.metrics .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $s.name }}
  labels: {{- merge dict $labels .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  jobLabel: firedamp/job
  selector:
    matchLabels: {{- include "firedamp.selector" (list . "metrics") | nindent 6 }}
  endpoints: [{port: metrics, interval: {{ .Values.serviceMonitor.interval }}}]
{{- end }}

{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $s.name }}
  labels: {{- merge dict $labels .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/dashboards/alerts.yaml" | required "files/dashboards must link to the repository's dashboards/" | nindent 2 }}
{{- end }}

{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $s.name }}-dashboard-{{ base $path | trimSuffix ".json" }}
  labels: {{- merge dict $labels $.Values.dashboards.labels | toYaml | nindent 4 }}
data:
  firedamp-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
