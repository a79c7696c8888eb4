# vLLM's production stack, disaggregated. The values of `model` are those that its router is given as
# --prefill-model-labels and --decode-model-labels.
# The names and ports are examples. Look at what a selector matches with kubectl get pods -l.
url: http://vllm-router-service.inference.svc
groups_by: cache_salt
recover_within: 15m
kubernetes:
  context: in-cluster
  namespace: inference
  pods:
    - {role: prefill, selector: model=llama-prefill, port: 8000}
    - {role: decode, selector: model=llama-decode, port: 8000}
