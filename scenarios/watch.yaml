format: 1
description: A few short prompts a minute, which is what `firedamp watch` sends unless it is given another scenario.
tenants:
  - name: probe-a
  - name: probe-b
prompt_tokens:
  uniform: [300, 1200]
phases:
  - {name: probe, duration: 1h, rate: 6/min}
