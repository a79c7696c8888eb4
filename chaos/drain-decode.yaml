format: 1
description: Stops one decode node politely, and starts it again.
faults:
  - {kind: drain, role: decode, count: 1, at: 30%, for: 20%}
