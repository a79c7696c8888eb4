format: 1
description: A quick look at whether the target answers, and whether Firedamp can prove its answers.
tenants:
  - name: acme
  - name: globex
prompt_tokens:
  uniform: [300, 900]
output_tokens: 64
stream_share: 75%
phases:
  - name: smoke
    requests: 24
    concurrency: 2
