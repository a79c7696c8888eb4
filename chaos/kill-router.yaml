format: 1
description: Crashes one router, even if it is the only one, and starts it again.
blast_radius: {leave_standing: 0}
faults:
  - {kind: kill, role: router, count: 1, at: 30%, for: 10%}
