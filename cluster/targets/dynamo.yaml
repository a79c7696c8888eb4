# A DynamoGraphDeployment named llm. Older ones label both roles nvidia.com/dynamo-component-type=worker, and tell
# them apart by nvidia.com/dynamo-sub-component-type. An operator that undoes a scale-down makes it a fault that
# took no effect; kill and drain are not affected.
# The names and ports are examples. Look at what a selector matches with kubectl get pods -l.
url: http://llm-frontend.inference.svc:8000
groups_by: header:x-tenant-id
recover_within: 15m
kubernetes:
  context: in-cluster
  namespace: inference
  pods:
    - role: prefill
      selector: nvidia.com/dynamo-graph-deployment-name=llm,nvidia.com/dynamo-component-type=prefill
    - role: decode
      selector: nvidia.com/dynamo-graph-deployment-name=llm,nvidia.com/dynamo-component-type=decode
