format: 1
description: Replays the trace that --trace names, dealt to four tenants, between audits of their boundary.
tenants:
  - {name: acme, weight: 4}
  - {name: globex, weight: 3}
  - {name: initech, weight: 2}
  - {name: umbrella}
reuse_audit: [calm, fault]
trace: {speed: 1}
