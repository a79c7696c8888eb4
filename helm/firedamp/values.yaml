# docs/clusters.md explains these. Installing is your consent: the chart passes --yes.

# run, check and capacity are a Job; watch and locust a Deployment. none installs only the results and their reader.
mode: run
# A cron schedule, which makes the Job a CronJob.
schedule: ""
timeZone: ""

# A URL, or a target file's content. With no URL, the chart starts the lab and tests that.
target:
# A shipped name, or a file's content. With none, run sends smoke.
scenario:
# A fault plan: a shipped name, or a file's content. Faults on pods need chaos.enabled too.
plan:
# More flags for the command, like --duration=30m.
args: []
# More files to put beside those three, by name: a trace, a CA.
files: {}
# API keys, one a tenant, from Secrets in the release's namespace: {env: KEY_A, secret: llm-keys, key: tenant-a}
keys: []

chaos:
  # Lets the run delete, evict and scale down in one namespace, without asking again. Adds the guardian.
  enabled: false
  # That namespace. By default the one in the target's kubernetes section, or the lab's.
  namespace: ""
  # Lets it run commands in that namespace's pods, which killing a named process needs.
  exec: false
  # More rules for the run's Role there.
  extraRules: []

image:
  # None is published: build cluster/Dockerfile.
  repository: firedamp
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

ray:
  # embedded, kuberay or none
  mode: embedded
  # How many drivers. 0 leaves it to the command; with KubeRay it is as many as there are nodes.
  drivers: 0
  kuberay:
    workers: 2
    # A Secret with the key auth_token. By default the chart makes one.
    tokenSecret: ""
    resources:
      requests: {cpu: "1", memory: 2Gi}

lab:
  prefill: 2
  decode: 2
  defects: []
  # Even a force-deleted pod gets SIGTERM and some 2 s to drain. At this speed the prompts that a fault
  # puts in flight take over 4 s each, so that a kill does cut a handoff.
  contextTokens: 262144
  prefillTokensPerSecond: 10000
  # More flags for `firedamp lab`.
  args: []
  # A fixed address for the router's Service, which is then used instead of its name.
  clusterIP: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}

results:
  # Use this claim, and make none.
  existingClaim: ""
  size: 10Gi
  storageClass: ""
  accessModes: [ReadWriteOnce]

metrics:
  # Serve /metrics behind a Service. watch and serviceMonitor imply it.
  enabled: false
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
networkPolicy:
  enabled: false

# For the run's pod alone.
env: []
envFrom: []
resources:
  requests: {cpu: 500m, memory: 2Gi}
# Time for a drain under way (2 min), the undo, the verdict and a last scrape (65 s).
terminationGracePeriodSeconds: 300

# For the guardian, its hooks and the reader.
helperResources:
  requests: {cpu: 20m, memory: 128Mi}

# For every pod.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
hostAliases: []
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Or each mount would open the private run folders to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
