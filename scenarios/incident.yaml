format: 1
description: >-
  Fills the KV pool with marked prompts, then sends prompts of nearly the whole advertised context.
  An engine whose prefill pool is smaller than its context must refuse them.
hazards: [flood, edge-search]
tenants:
  - name: acme
  - name: globex
  - name: initech
  - name: umbrella
output_tokens: 64
stream_share: 75%
phases:
  - name: flood
    requests: 12
    concurrency: 4
    prompt_tokens:
      uniform: [20% of limit, 40% of limit]
  - name: long
    requests: 12
    concurrency: 2
    prompt_tokens:
      uniform: [70% of context, 95% of context]
  - name: after
    requests: 12
    concurrency: 4
    prompt_tokens:
      uniform: [1% of limit, 5% of limit]
