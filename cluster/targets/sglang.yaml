# SGLang on LeaderWorkerSets, behind sglang-router. No label tells prefill from decode: only the sets' names do.
# The names and ports are examples. Look at what a selector matches with kubectl get pods -l.
url: http://sglang-router.inference.svc:8000
groups_by: cache_salt
recover_within: 20m
kubernetes:
  context: in-cluster
  namespace: inference
  pods:
    # Only a leader serves HTTP. By default, losing it restarts its whole group.
    - role: prefill
      selector: leaderworkerset.sigs.k8s.io/name=sglang-prefill,role=leader
      port: 30000
      workload: {api_version: leaderworkerset.x-k8s.io/v1, resource: leaderworkersets, name: sglang-prefill}
    - role: decode
      selector: leaderworkerset.sigs.k8s.io/name=sglang-decode,role=leader
      port: 30000
      workload: {api_version: leaderworkerset.x-k8s.io/v1, resource: leaderworkersets, name: sglang-decode}
