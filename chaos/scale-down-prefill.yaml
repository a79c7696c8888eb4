format: 1
description: Scales the prefill workload on Kubernetes down by one replica, and back.
faults:
  - {kind: scale-down, role: prefill, count: 1, at: 30%, for: 40%}
