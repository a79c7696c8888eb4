format: 1
description: Hangs up during upload, prefill and decode, and retries at once; reads some answers slowly.
faults:
  - {kind: cancel-and-retry, at: 30%, for: 40%}
