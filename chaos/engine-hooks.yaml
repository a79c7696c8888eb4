format: 1
description: Has each engine abort all its work, and later flush its cache.
faults:
  - {kind: abort-all, at: 30%}
  - {kind: flush-cache, at: 60%}
