# llm-d, or KServe's LLMInferenceService, which has the same labels. If the namespace serves several models, add a
# label that narrows each selector to one.
# The names and ports are examples. Look at what a selector matches with kubectl get pods -l.
url: http://inference-gateway.inference.svc
groups_by: cache_salt
recover_within: 15m
kubernetes:
  context: in-cluster
  namespace: inference
  pods:
    # Where a replica spans pods, add replica_label: leaderworkerset.sigs.k8s.io/group-key, and its workload.
    - {role: prefill, selector: llm-d.ai/role=prefill, port: 8000}
    - {role: decode, selector: llm-d.ai/role=decode, port: 8000}
