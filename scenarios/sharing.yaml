format: 1
description: >-
  Users in teams in two organisations, with a public prefix, documents that each group shares, and private ones.
  The boundary is audited under every condition.
tenants:
  - {name: ann, org: acme, team: search, weight: 3}
  - {name: amir, org: acme, team: support, weight: 3}
  - {name: alba, org: acme, team: legal}
  - {name: gus, org: globex, weight: 3}
sharing: org
kept_apart: [legal]
reuse_audit: [calm, load, eviction, fault, endpoints, unsalted]
public_prefixes: {tokens: 2% of context}
shared_documents: {tokens: 5% of context, count: 8, share: 70%}
prompt_tokens:
  uniform: [8% of context, 10% of context]
phases:
  - {name: steady, duration: 5m, concurrency: 8}
