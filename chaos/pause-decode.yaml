format: 1
description: Freezes one decode node with work in flight, and lets it go on.
faults:
  - {kind: pause, role: decode, count: 1, at: 30%, for: 20%}
