format: 1
url: https://llm.example.com/v1
endpoint: completions
model: my-model
api_key_env: [KEY_A, KEY_B]
api_key_file: c.key
api_key_command: cat d.key
refresh_keys_every: 2m
requires_key: true
groups_by: header:X-Tenant-Id
access: {revoke: ./revoke, restore: ./restore, regroup: ./regroup, grace: 5s, timeout: 1m}
headers: {X-Test: firedamp}
body: {priority: 1}
context_tokens: 1M
pool_tokens: 681,280
floor_tokens_per_s: 200k
recover_within: 20m
price: {per_million_prompt_tokens: 0.5, per_million_output_tokens: 2}
live: true
allow: [long-probe, kill]
nodes:
  - {name: router, role: router, url: "http://10.0.0.1:8000", process: {pid_file: router.pid, start: [./router, -v]}}
  - name: decode-0
    role: decode
    commands:
      kill: {inject: ./stop, undo: ./start, verify: ./is-up, timeout: 30s}
kubernetes:
  context: staging
  namespace: inference
  kubeconfig: kubeconfig
  journal: faults
  pods:
    - role: prefill
      selector: role=prefill
      port: 8000
      replica_label: group
      container: engine
      workload: {api_version: apps/v1, resource: statefulsets, name: prefill}
