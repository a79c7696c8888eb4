format: 1
description: Prompts within a page of the pool's size. On some engines these wedge a replica until it is restarted.
faults:
  - {kind: force-rejections, rejections: [pool-edge], at: 30%, for: 10%}
