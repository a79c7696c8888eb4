{{/* The files in /etc/firedamp. Text is passed on as it is, since Helm reads `no` and `007` differently. */}}
{{- define "firedamp.files" -}}
{{- $files := dict "target.yaml" (toYaml (include "firedamp.settings" . | fromJson).target) -}}
{{- range $key, $content := pick .Values "scenario" "plan" -}}
  {{- if include "firedamp.isContent" $content -}}
    {{- $_ := set $files (printf "%s.yaml" $key) (kindIs "string" $content | ternary $content (toYaml $content)) -}}
  {{- end -}}
{{- end -}}
{{- toYaml (merge $files .Values.files) -}}
{{- end }}

{{- define "firedamp.rayAddress" -}}
{{ include "firedamp.name" . }}-head-svc.{{ .Release.Namespace }}.svc:6379
{{- end }}

{{/* The run's container. With no --out, each run makes a folder of its own under runs/. */}}
{{- define "firedamp.runContainer" -}}
{{- $s := include "firedamp.settings" . | fromJson -}}
{{- $mode := .Values.mode -}}
{{- $kuberay := eq $s.ray "kuberay" -}}
{{- $nodes := add .Values.ray.kuberay.workers 2 -}}
{{- $node := $kuberay | ternary (include "firedamp.rayNode" . | fromYaml) dict -}}
name: firedamp
{{- if $kuberay }}
command: [python, /opt/chart/join_ray.py, {{ include "firedamp.rayAddress" . | quote }}, "{{ $nodes }}", firedamp]
{{- else }}
command: [firedamp]
{{- end }}
args:
  - {{ $mode }}
  {{- if include "firedamp.isContent" .Values.scenario }}
  - /etc/firedamp/scenario.yaml
  {{- else if or .Values.scenario (eq $mode "run") }}
  - {{ .Values.scenario | default "smoke" | quote }}
  {{- end }}
  - {{ if ne $mode "check" }}--target={{ end }}/etc/firedamp/target.yaml
  {{- with .Values.plan }}
  - {{ printf "--chaos=%s" (include "firedamp.isContent" . | empty | ternary . "/etc/firedamp/plan.yaml") | quote }}
  {{- end }}
  {{- if ne $mode "watch" }}
  - --ray={{ get (dict "embedded" "local" "none" "off" "kuberay" (include "firedamp.rayAddress" .)) $s.ray }}
  {{- end }}
  {{- if and (or .Values.ray.drivers $kuberay) (ne $mode "check") }}
  - --workers={{ .Values.ray.drivers | default $nodes }}
  {{- end }}
  {{- if not (pick $s.target "api_key_env" "api_key_file" "api_key_command") }}
  {{- range .Values.keys }}
  - --api-key-env={{ .env }}
  {{- end }}
  {{- end }}
  {{- if $s.metrics }}
  - --metrics=0.0.0.0:9464
  {{- end }}
  - --yes
  {{- range .Values.args }}
  - {{ quote . }}
  {{- end }}
workingDir: /results
{{- if $s.metrics }}
ports: [{name: metrics, containerPort: 9464}]
{{- end }}
env:
  # On the volume, so that `firedamp heal` in a later pod finds this run.
  - {name: XDG_STATE_HOME, value: /results/.state}
  {{- range .Values.keys }}
  - name: {{ quote .env }}
    valueFrom: {secretKeyRef: {name: {{ quote .secret }}, key: {{ quote .key }}}}
  {{- end }}
  {{- with concat ($node.env | default list) .Values.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- with .Values.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
volumeMounts:
  - {name: results, mountPath: /results}
  - {name: files, mountPath: /etc/firedamp, readOnly: true}
  - {name: scripts, mountPath: /opt/chart, readOnly: true}
  - {name: shm, mountPath: /dev/shm}
  {{- with $node.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
resources: {{- toYaml .Values.resources | nindent 2 }}
{{- end }}

{{- define "firedamp.awaitLab" -}}
{{- $s := include "firedamp.settings" . | fromJson -}}
name: await-lab
command:
  - python
  - /opt/chart/await_lab.py
  - {{ quote .Release.Namespace }}
  - firedamp/lab={{ $s.name }}
  - "{{ add 1 .Values.lab.prefill .Values.lab.decode }}"
  - {{ $s.target.url }}
volumeMounts: [{name: scripts, mountPath: /opt/chart, readOnly: true}]
resources: {{- toYaml .Values.helperResources | nindent 2 }}
{{- end }}

{{- define "firedamp.runSpec" -}}
{{- $s := include "firedamp.settings" . | fromJson -}}
restartPolicy: {{ has .Values.mode (list "watch" "locust") | ternary "Always" "Never" }}
terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
volumes:
  - {name: results, persistentVolumeClaim: {claimName: {{ quote $s.claim }}}}
  - {name: files, configMap: {name: {{ $s.name }}-files}}
  - {name: scripts, configMap: {name: {{ $s.name }}-scripts}}
  # Ray's object store, for which a pod's own 64 MB is too small.
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
{{- end }}

{{- define "firedamp.runPod" -}}
{{- $s := include "firedamp.settings" . | fromJson -}}
{{- $inputs := list (include "firedamp.files" .) (and $s.lab .Values.lab) .Values.chaos -}}
{{- include "firedamp.pod" (dict
  "root" . "component" "run"
  "labels" (dict "firedamp/ray" $s.name)
  "annotations" (dict "firedamp/inputs" (toJson $inputs | sha256sum) "cluster-autoscaler.kubernetes.io/safe-to-evict" "false")
  "account" (and $s.namespace $s.name)
  "init" (and $s.lab (include "firedamp.awaitLab" . | fromYaml))
  "container" (include "firedamp.runContainer" . | fromYaml)
  "spec" (include "firedamp.runSpec" . | fromYaml)) -}}
{{- end }}

{{/* A Job can't be changed, so it is named for its content: an upgrade starts a run only if it changes the run. */}}
{{- define "firedamp.jobName" -}}
{{ include "firedamp.name" . }}-{{ .Values.mode }}-{{ include "firedamp.runPod" . | sha256sum | trunc 6 }}
{{- end }}

{{/* One pod, once: neither a failed verdict nor an eviction may start the chaos again. */}}
{{- define "firedamp.jobSpec" -}}
backoffLimit: 0
template: {{- include "firedamp.runPod" . | nindent 2 }}
{{- end }}
