format: 1
description: A surge from clients that retry with back-off. The last phase shows whether their retries outlast it.
prompt_tokens:
  uniform: [2% of context, 10% of context]
retries: {attempts: 4, back_off: 500ms, max_back_off: 10s}
phases:
  - {name: before, duration: 2m, rate: 2, arrivals: poisson}
  - {name: surge, duration: 30s, rate: 30, arrivals: poisson}
  - {name: after, duration: 2m30s, rate: 2, arrivals: poisson}
