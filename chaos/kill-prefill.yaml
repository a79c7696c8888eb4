format: 1
description: Crashes one prefill node with work in flight, and starts it again.
faults:
  - {kind: kill, role: prefill, count: 1, at: 30%, for: 20%}
