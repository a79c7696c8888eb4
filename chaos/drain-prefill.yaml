format: 1
description: Stops one prefill node politely, and starts it again.
faults:
  - {kind: drain, role: prefill, count: 1, at: 30%, for: 20%}
