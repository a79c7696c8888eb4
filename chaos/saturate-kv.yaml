format: 1
description: Holds long requests open until the KV pool is full, and keeps it so.
faults:
  - {kind: saturate-kv, at: 30%, for: 30%}
