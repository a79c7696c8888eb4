format: 1
description: >-
  Two organisations merge, a member leaves, and a key is revoked, with an audit after each.
  It needs four keys, and a target file with access.revoke.
tenants:
  - {name: ann, org: acme}
  - {name: amir, org: acme}
  - {name: gus, org: globex}
  - {name: ines, org: initech}
reuse_audit: [calm]
shared_documents: {tokens: 5% of context, count: 8, share: 70%}
prompt_tokens:
  uniform: [6% of context, 8% of context]
phases:
  - {name: before, duration: 2m, concurrency: 8}
  - {name: merged, duration: 2m, concurrency: 8, change: {merge: [acme, globex]}}
  - {name: left, duration: 2m, concurrency: 8, change: {leave: amir}}
  - {name: revoked, duration: 2m, concurrency: 8, change: {revoke: amir}}
