format: 1
description: Chats and agents whose context grows with each turn, behind two system prompts.
tenants:
  - {name: acme, weight: 2}
  - {name: globex}
  - {name: initech}
reuse_audit: [calm]
public_prefixes: {tokens: 256, count: 2}
prompt_tokens:
  lognormal: {median: 1200, sigma: 0.6, min: 600, max: 50% of context}
output_tokens:
  uniform: [64, 192]
conversations:
  turns: [2, 8]
  turn_tokens:
    lognormal: {median: 300, sigma: 0.7, min: 128, max: 2000}
  think_time: 4s
  tools_share: 30%
phases:
  - {name: chat, duration: 10m, rate: 1, arrivals: poisson}
