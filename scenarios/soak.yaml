format: 1
description: An hour of mixed tenants and lengths, up to nearly the whole advertised context.
tenants:
  - {name: acme-search, org: acme, weight: 4}
  - {name: acme-legal, org: acme, weight: 1}
  - {name: globex, weight: 3}
  - {name: initech, weight: 2}
prompt_tokens:
  mix:
    - weight: 85%  # chat
      tokens:
        lognormal: {median: 1500, sigma: 1.0, min: 300, max: 25% of context}
    - weight: 12%  # documents
      tokens:
        uniform: [2% of context, 25% of context]
    - weight: 3%  # the long end, where a small pool shows
      tokens:
        uniform: [25% of context, 95% of context]
output_tokens:
  lognormal: {median: 96, sigma: 0.5, min: 64, max: 512}
stream_share: 90%
reuse_audit: [calm, load, fault]
drift: {latency: 100%, idle_kv: 5%}
phases:
  - {name: warm-up, duration: 5m, rate: 0.5, ramp_to: 3, arrivals: poisson, warm_up: true}
  - {name: steady, duration: 50m, rate: 3, arrivals: poisson}
  - {name: cool-down, duration: 5m, rate: 1, arrivals: poisson}
