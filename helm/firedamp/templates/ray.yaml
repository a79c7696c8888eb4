{{- $s := include "firedamp.settings" . | fromJson -}}

{{- /* Takes (list ROOT COMPONENT PORT). KubeRay's own probes need wget and Ray's dashboard, which the image lacks. */ -}}
{{- define "firedamp.rayPod" -}}
{{- $root := first . -}}
{{- $name := include "firedamp.name" $root -}}
{{- $port := dict "port" (last .) -}}
{{- $container := merge (include "firedamp.rayNode" $root | fromYaml) (dict
  "name" "ray" "resources" $root.Values.ray.kuberay.resources
  "ports" (list (dict "name" (eq (index . 1) "ray-head" | ternary "gcs-server" "raylet") "containerPort" (last .)))
  "readinessProbe" (dict "tcpSocket" $port "periodSeconds" 2)
  "livenessProbe" (dict "tcpSocket" $port "initialDelaySeconds" 120)) -}}
{{- $_ := set $container "volumeMounts" (append $container.volumeMounts (dict "name" "shm" "mountPath" "/dev/shm")) -}}
{{- include "firedamp.pod" (dict
  "root" $root "component" (index . 1) "labels" (dict "firedamp/ray" $name) "container" $container
  "spec" (dict "volumes" (list
    (dict "name" "scripts" "configMap" (dict "name" (printf "%s-scripts" $name)))
    (dict "name" "shm" "emptyDir" (dict "medium" "Memory" "sizeLimit" "512Mi"))))) -}}
{{- end }}

{{- define "firedamp.rayStartParams" -}}
num-cpus: "1"
num-gpus: "0"
resources: '"{\"TPU\": 0}"'
object-store-memory: "104857600"
node-manager-port: "6380"
{{- end }}

{{- if eq $s.ray "kuberay" }}
{{- if not .Values.ray.kuberay.tokenSecret }}
{{- $before := lookup "v1" "Secret" .Release.Namespace (printf "%s-ray" $s.name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $s.name }}-ray
  labels: {{- include "firedamp.labels" (list . "ray") | nindent 4 }}
data:
  auth_token: {{ dig "data" "auth_token" (randAlphaNum 64 | b64enc) $before }}
{{- end }}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ $s.name }}
  labels: {{- include "firedamp.labels" (list . "ray") | nindent 4 }}
spec:
  headGroupSpec:
    rayStartParams:
      include-dashboard: "false"
      {{- include "firedamp.rayStartParams" . | nindent 6 }}
    template: {{- include "firedamp.rayPod" (list . "ray-head" 6379) | nindent 6 }}
  workerGroupSpecs:
    - groupName: drivers
      {{- range list "replicas" "minReplicas" "maxReplicas" }}
      {{ . }}: {{ int $.Values.ray.kuberay.workers }}
      {{- end }}
      rayStartParams: {{- include "firedamp.rayStartParams" . | nindent 8 }}
      template: {{- include "firedamp.rayPod" (list . "ray-worker" 6380) | nindent 8 }}
{{- end }}

{{- if and $s.active .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $s.name }}-ray
  labels: {{- include "firedamp.labels" (list . "ray") | nindent 4 }}
spec:
  podSelector: {matchLabels: {firedamp/ray: {{ $s.name }}}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {firedamp/ray: {{ $s.name }}}}}]
    {{- if $s.metrics }}
    - ports: [{port: 9464}]
    {{- end }}
{{- end }}
