format: 1
description: The same mean rate, first evenly and then in bursts of 20 at once.
prompt_tokens:
  uniform: [1% of context, 5% of context]
phases:
  - {name: even, duration: 1m, rate: 4}
  - {name: bursts, duration: 4m, rate: 4, burst: 20, arrivals: poisson}
