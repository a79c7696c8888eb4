{{/* Short enough for a CronJob's name, with any suffix that the chart adds. */}}
{{- define "firedamp.name" -}}
{{- $name := contains "firedamp" .Release.Name | ternary .Release.Name (printf "%s-firedamp" .Release.Name) -}}
{{- $name = regexReplaceAll "^([0-9])" (replace "." "-" $name) "r${1}" -}}
{{- if gt (len $name) 40 }}{{ trunc 33 $name }}-{{ sha256sum $name | trunc 6 }}{{ else }}{{ $name }}{{ end -}}
{{- end }}

{{/* As JSON, the content of a target or plan, which is given as a mapping or as text. Takes (list KEY VALUE). */}}
{{- define "firedamp.parse" -}}
{{- $content := last . -}}
{{- if kindIs "string" $content -}}
  {{- $content = fromYaml $content -}}
  {{- with $content.Error }}{{ fail (printf "%s is not a YAML mapping: %s" (first $) .) }}{{ end -}}
{{- end -}}
{{- toJson ($content | default dict) -}}
{{- end }}

{{/* Not empty if a value is a file's content, rather than a name or a URL. */}}
{{- define "firedamp.isContent" -}}
{{- if and . (or (kindIs "map" .) (regexMatch "\\n|: " (toString .))) }}true{{ end -}}
{{- end }}

{{/*
What follows from the values, as JSON, so that the target file, the Roles and the guardian can't disagree.
  target      the target file
  lab         whether the lab is deployed
  namespace   where the Roles are; empty if there are none
  grant       what they are named, and journal what the ConfigMap is
  guarded     whether there is a guardian
  ray         embedded, kuberay or none
*/}}
{{- define "firedamp.settings" -}}
{{- $name := include "firedamp.name" . -}}
{{- $chaos := .Values.chaos -}}
{{- $active := ne .Values.mode "none" -}}

{{- $target := dict -}}
{{- if include "firedamp.isContent" .Values.target -}}
  {{- $target = include "firedamp.parse" (list "target" .Values.target) | fromJson -}}
{{- else if .Values.target -}}
  {{- if not (regexMatch "^https?://" .Values.target) -}}
    {{- fail "target must be a URL or a target file's content (--set-file target=FILE); leave it out for the lab" -}}
  {{- end -}}
  {{- $target = dict "url" .Values.target -}}
{{- end -}}

{{- $lab := not $target.url -}}
{{- if $lab -}}
  {{- if $target.kubernetes }}{{ fail "target has a kubernetes section but no url" }}{{ end -}}
  {{- $pods := list -}}
  {{- range list "router" "prefill" "decode" -}}
    {{- $selector := printf "firedamp/lab=%s,firedamp/role=%s" $name . -}}
    {{- $pods = append $pods (dict "role" . "selector" $selector "port" 8000) -}}
  {{- end -}}
  {{- $host := .Values.lab.clusterIP | default (printf "%s-lab.%s.svc" $name .Release.Namespace) -}}
  {{- $_ := set $target "url" (printf "http://%s:8000" $host) -}}
  {{- $_ := set $target "kubernetes" (dict "namespace" .Release.Namespace "pods" $pods) -}}
  {{- $target = merge $target (dict "groups_by" "cache_salt" "recover_within" "2m") -}}
{{- end -}}

{{- $section := $target.kubernetes | default dict -}}
{{- $namespace := "" -}}
{{- if and $active (or $section $chaos.enabled) -}}
  {{- $namespace = $chaos.namespace | default $section.namespace | required "name the target's namespace, in chaos.namespace or target.kubernetes.namespace" -}}
{{- end -}}
{{/* Releases of one name in two namespaces may share a target. */}}
{{- $grant := eq $namespace .Release.Namespace | ternary $name (printf "%s.%s" $name .Release.Namespace) -}}
{{- $journal := printf "%s-journal" $grant -}}
{{- if and $active $section -}}
  {{- if $section.kubeconfig }}{{ fail "target.kubernetes.kubeconfig can't be used: the run has the chart's service account" }}{{ end -}}
  {{- range $key, $value := dict "context" "in-cluster" "namespace" $namespace "journal" $journal -}}
    {{- if ne (get $section $key | default $value) $value -}}
      {{- fail (printf "target.kubernetes.%s is %q, but the chart's Role is for %q" $key (get $section $key) $value) -}}
    {{- end -}}
    {{- $_ := set $section $key $value -}}
  {{- end -}}
{{- end -}}

{{- dict
  "name" $name "active" $active "target" $target "lab" (and $active $lab)
  "namespace" $namespace "grant" $grant "journal" $journal
  "guarded" (and $active $chaos.enabled (not (empty $section)))
  "ray" (has .Values.mode (list "watch" "none") | ternary "none" .Values.ray.mode)
  "metrics" (and $active (or .Values.metrics.enabled .Values.serviceMonitor.enabled (eq .Values.mode "watch")))
  "claim" (.Values.results.existingClaim | default (printf "%s-results" $name))
  | toJson -}}
{{- end }}
