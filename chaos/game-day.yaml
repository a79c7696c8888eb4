format: 1
description: A calm start; each fault alone, then several at once; a calm end.
blast_radius: {leave_standing: 1, max_nodes: 1}
faults:
  - {kind: kill, role: prefill, at: 15%, for: 5%}
  - {kind: saturate-kv, at: 28%, for: 6%}
  - {kind: force-rejections, at: 44%, for: 5%}
  - {kind: cancel-and-retry, at: 58%, for: 6%}
  # All at once.
  - {kind: cancel-and-retry, at: 70%, for: 10%}
  - {kind: kill, role: prefill, overlap: true, at: 1%, for: 5%}
  - {kind: force-rejections, overlap: true, at: 2%, for: 5%}
