format: 1
name: stored
description: Most of what a scenario can say.
tenants:
  - {name: search, org: acme, team: web, weight: 3, api_key_env: ACME_KEY}
  - {name: ads, org: acme, api_key_file: ads.key, headers: {X-Plan: gold}, output_tokens: 128}
  - {name: no, api_key_command: cat no.key, body: {user: "007"}, prompt_tokens: {uniform: [1k, 2k]}}
sharing: team
kept_apart: [ads]
reuse_audit: [calm, load]
prompt_tokens:
  mix:
    - {weight: 90%, tokens: {lognormal: {median: 2k, sigma: 1, min: 300, max: 25% of context}}}
    - {weight: 10%, tokens: 110% of pool}
output_tokens: 96
stream_share: 80%
needle_share: 0.1
temperature: 0.7
answers: free
deadline: {base: 1m30s, per_million_prompt_tokens: 10m, per_output_token: 100ms}
hazards: [edge-search]
public_prefixes: {tokens: 1k, count: 2, share: 50%}
shared_documents: {tokens: 4k}
conversations: {share: 20%, turns: [2, 4], turn_tokens: 400, think_time: 2s, tools_share: 10%}
retries: {attempts: 4, back_off: 250ms, max_back_off: 10s}
objectives:
  - {tenants: [search], prompts_up_to: 8k, calm_only: true, first_token: 2s, between_tokens: 50ms, met_by: 99%}
  - {prompts_over: 8k, total: 1m, useful_share: 95%, leak_rate_under: 1%}
drift: {latency: 25%, idle_kv: 10%}
phases:
  - {name: ramp, duration: 5m, rate: 0, ramp_to: 30/min, arrivals: poisson, warm_up: true}
  - {name: bursts, duration: 1h30m, rate: 4, burst: 8, weights: {ads: 5}, change: {leave: search}}
  - {name: hold, requests: 500, concurrency: 16, prompt_tokens: 50% of limit, change: {revoke: ads}}
