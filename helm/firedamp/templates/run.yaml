{{- $s := include "firedamp.settings" . | fromJson -}}
{{- if $s.active }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $s.name }}-files
  labels: {{- include "firedamp.labels" (list . "run") | nindent 4 }}
data: {{- include "firedamp.files" . | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $s.name }}-scripts
  labels: {{- include "firedamp.labels" (list . "run") | nindent 4 }}
data:
  ray_bootstrap_config.yaml: "{}"
  {{- (.Files.Glob "scripts/*.py").AsConfig | nindent 2 }}
---
{{- if has .Values.mode (list "watch" "locust") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $s.name }}-{{ .Values.mode }}
  labels: {{- include "firedamp.labels" (list . "run") | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "firedamp.selector" (list . "run") | nindent 6 }}
  template: {{- include "firedamp.runPod" . | nindent 4 }}
{{- else if .Values.schedule }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $s.name }}-{{ .Values.mode }}
  labels: {{- include "firedamp.labels" (list . "run") | nindent 4 }}
spec:
  schedule: {{ quote .Values.schedule }}
  {{- with .Values.timeZone }}
  timeZone: {{ quote . }}
  {{- end }}
  concurrencyPolicy: Forbid
  {{- /* A start that was missed is skipped, not made up at an hour that nobody chose. */}}
  startingDeadlineSeconds: 300
  failedJobsHistoryLimit: 5
  jobTemplate:
    metadata:
      labels: {{- include "firedamp.labels" (list . "run") | nindent 8 }}
    spec: {{- include "firedamp.jobSpec" . | nindent 6 }}
{{- else }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "firedamp.jobName" . }}
  labels: {{- include "firedamp.labels" (list . "run") | nindent 4 }}
spec: {{- include "firedamp.jobSpec" . | nindent 2 }}
{{- end }}
{{- end }}
