{{- $s := include "firedamp.settings" . | fromJson -}}
{{- if not .Values.results.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $s.claim }}
  labels: {{- include "firedamp.labels" (list . "results") | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: {{ toJson .Values.results.accessModes }}
  {{- with .Values.results.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ quote .Values.results.size }}}}
{{- end }}
---
{{- /* Nothing can be copied from a finished pod. This one is scaled up only for that, so it holds no volume from a run. */}}
{{- $beside := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "firedamp.selector" (list . "run") | fromYaml)) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $s.name }}-reader
  labels: {{- include "firedamp.labels" (list . "reader") | nindent 4 }}
spec:
  replicas: 0
  selector:
    matchLabels: {{- include "firedamp.selector" (list . "reader") | nindent 6 }}
  template: {{- include "firedamp.pod" (dict
    "root" . "component" "reader"
    "container" (dict
      "name" "reader" "command" (list "sleep" "infinity") "workingDir" "/results" "resources" .Values.helperResources
      "volumeMounts" (list (dict "name" "results" "mountPath" "/results")))
    "spec" (dict
      "affinity" (dict "podAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list (dict "weight" 100 "podAffinityTerm" $beside))))
      "volumes" (list (dict "name" "results" "persistentVolumeClaim" (dict "claimName" $s.claim))))) | nindent 4 }}
