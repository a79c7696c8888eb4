{{- /* Values that the schema allows one by one, but that make no sense together. This renders nothing. */ -}}
{{- $s := include "firedamp.settings" . | fromJson -}}
{{- $mode := .Values.mode -}}
{{- $chaos := .Values.chaos -}}
{{- if $s.active -}}

{{- if and .Values.schedule (has $mode (list "watch" "locust")) -}}
  {{- fail (printf "schedule is for run, check and capacity; %s is a Deployment" $mode) -}}
{{- end -}}
{{- if and (or .Values.plan $chaos.enabled) (has $mode (list "watch" "check")) -}}
  {{- fail (printf "%s injects no faults: leave out plan and chaos.enabled" $mode) -}}
{{- end -}}
{{- if and .Values.scenario (eq $mode "check") }}{{ fail "check takes no scenario" }}{{ end -}}
{{- if and .Values.ray.drivers (has $mode (list "watch" "check")) }}{{ fail (printf "%s takes no ray.drivers" $mode) }}{{ end -}}
{{- if and (eq .Values.ray.mode "kuberay") (eq $mode "watch") }}{{ fail "watch runs without Ray: leave out ray.mode" }}{{ end -}}
{{- if and (or $chaos.exec $chaos.extraRules) (not $chaos.enabled) -}}
  {{- fail "chaos.exec and chaos.extraRules need chaos.enabled=true" -}}
{{- end -}}
{{- if and .Values.lab.defects (not $s.lab) }}{{ fail "lab.defects is set, but the target has a url, so there is no lab" }}{{ end -}}

{{- $instead := dict
  "--chaos" "set plan" "--target" "set target" "--ray" "set ray.mode" "--workers" "set ray.drivers"
  "--metrics" "set metrics.enabled" "--out" "each run gets a folder of its own on the results volume"
  "--headless" "a Deployment would start it again for ever, so use mode=run" -}}
{{- range .Values.args -}}
  {{- $flag := splitList "=" . | first -}}
  {{- with get $instead $flag }}{{ fail (printf "args can't hold %s: %s" $flag .) }}{{ end -}}
{{- end -}}

{{- $plan := .Values.plan -}}
{{- if and $plan (not (include "firedamp.isContent" $plan)) -}}
  {{- $plan = get .Values.files (base $plan) | default (.Files.Get (printf "files/chaos/%s.yaml" $plan)) -}}
  {{- if not (or $plan (hasPrefix "/" .Values.plan)) -}}
    {{- fail (printf "plan %q is not a shipped one; for a file, use --set-file plan=FILE" .Values.plan) -}}
  {{- end -}}
{{- end -}}
{{- $roles := list -}}
{{- range dig "kubernetes" "pods" list $s.target }}{{ $roles = append $roles .role }}{{ end -}}
{{- range (include "firedamp.parse" (list "plan" $plan) | fromJson).faults -}}
  {{- if and (has .kind (list "kill" "drain" "scale-down")) (has .role $roles) (not $chaos.enabled) -}}
    {{- fail (printf "the plan has a %s of %s pods in %s: allow that with chaos.enabled=true" .kind .role $s.namespace) -}}
  {{- end -}}
  {{- if and .process (not $chaos.exec) -}}
    {{- fail (printf "the plan kills the process %v inside pods: allow that with chaos.exec=true" .process) -}}
  {{- end -}}
{{- end -}}

{{- end -}}
