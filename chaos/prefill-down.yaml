format: 1
description: Keeps one prefill node down throughout, and starts it again. It is made for `firedamp capacity`.
faults:
  - {kind: kill, role: prefill, count: 1, at: 0s, for: 100%}
