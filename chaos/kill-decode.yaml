format: 1
description: Crashes one decode node with work in flight, and starts it again.
faults:
  - {kind: kill, role: decode, count: 1, at: 30%, for: 20%}
