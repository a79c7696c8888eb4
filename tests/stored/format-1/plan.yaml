format: 1
name: stored
description: Most of what a plan can say.
rest: 30s
blast_radius: {leave_standing: 2, max_nodes: 3}
stop_when: {forbidden: true, useful_share_under: 50%, over_requests: 100}
faults:
  - {kind: kill, role: prefill, count: 2, at: 10%, for: 1m, every: 20m}
  - {kind: saturate-kv, overlap: true, at: 5s, prompt_tokens: 90% of limit}
  - {kind: kill, role: prefill, selector: zone=a, process: scheduler, phase: bursts}
  - {kind: force-rejections, at: 80%, rejections: [pool, queue], burst: 64}
