format: 1
description: Freezes one prefill node with work in flight, and lets it go on.
faults:
  - {kind: pause, role: prefill, count: 1, at: 30%, for: 20%}
