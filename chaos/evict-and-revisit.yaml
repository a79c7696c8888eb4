format: 1
description: Sends documents, floods them out of the prefix cache, and asks about them again.
faults:
  - {kind: evict-and-revisit, at: 30%, for: 30%}
