format: 1
description: >-
  One tenant turns to many long prompts, while three quiet ones keep their pace and must keep their first token.
  Copy it, and set the objective to what you promise.
tenants:
  - {name: acme}
  - {name: globex}
  - {name: initech}
  - name: noisy
    prompt_tokens:
      uniform: [10% of limit, 30% of limit]
prompt_tokens:
  uniform: [300, 900]
objectives:
  - {tenants: [acme, globex, initech], first_token: 5s, met_by: 90%}
phases:
  - {name: quiet, duration: 2m, rate: 2, arrivals: poisson, weights: {noisy: 0.01}}
  - {name: noisy, duration: 6m, rate: 4, arrivals: poisson, weights: {noisy: 3}}
  - {name: after, duration: 2m, rate: 2, arrivals: poisson, weights: {noisy: 0.01}}
