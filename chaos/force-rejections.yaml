format: 1
description: Prompts past the pool and the context, a full queue and bad keys, each after others have filled the pages.
faults:
  - {kind: force-rejections, at: 30%, for: 30%}
