{{- $s := include "firedamp.settings" . | fromJson -}}
{{- $name := printf "%s-guardian" $s.name -}}
{{- $args := list -}}

{{- /* Takes a dict: root, component, args, restartPolicy. */ -}}
{{- define "firedamp.guardianPod" -}}
{{- include "firedamp.pod" (dict
  "root" .root "component" .component
  "account" (printf "%s-guardian" (include "firedamp.name" .root))
  "container" (dict "name" "guardian" "command" (list "firedamp") "args" .args "resources" .root.Values.helperResources)
  "spec" (dict "restartPolicy" .restartPolicy)) -}}
{{- end }}

{{- if $s.guarded }}
{{- $args = list "guardian" "--context=in-cluster" (printf "--namespace=%s" $s.namespace) (printf "--journal=%s" $s.journal) }}
{{- /* It has no data here: the keys are the runs', and an upgrade must leave them. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $s.journal }}
  namespace: {{ quote $s.namespace }}
  labels: {{- include "firedamp.labels" (list . "journal") | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "firedamp.labels" (list . "guardian") | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "firedamp.selector" (list . "guardian") | nindent 6 }}
  template: {{- include "firedamp.guardianPod" (dict "root" . "component" "guardian" "args" $args "restartPolicy" "Always") | nindent 4 }}
{{- end }}

{{- /*
Whatever takes the Roles away must first restore what is scaled down, since no run could afterwards. Uninstalling does,
and so does an upgrade that turns chaos off or moves it to another namespace.
*/}}
{{- $hooks := dict }}
{{- if $s.guarded }}{{ $_ := set $hooks "pre-delete" $args }}{{ end }}
{{- if .Release.IsUpgrade }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace $name }}
{{- $before := (first .spec.template.spec.containers).args }}
{{- if ne (toJson $before) (toJson $args) }}{{ $_ := set $hooks "pre-upgrade" $before }}{{ end }}
{{- end }}
{{- end }}
{{- range $hook, $flags := $hooks }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $s.name }}-{{ $hook }}
  labels: {{- include "firedamp.labels" (list $ "close") | nindent 4 }}
  annotations:
    helm.sh/hook: {{ $hook }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 240
  template: {{- include "firedamp.guardianPod" (dict "root" $ "component" "close" "args" (append $flags "--close") "restartPolicy" "Never") | nindent 4 }}
{{- end }}
