# For a target whose `pause` commands apply a Chaos Mesh resource, as those of cluster/targets/chaos-mesh.yaml do.
format: 1
description: Cuts one prefill node off from the decode nodes, for less time than the resource takes to expire by itself.
faults:
  - {kind: pause, role: prefill, count: 1, at: 30%, for: 60s}
