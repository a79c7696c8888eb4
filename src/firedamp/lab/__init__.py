"""The lab: a disaggregated inference engine in miniature, which shares no code with the tester.

`supervisor` starts a `router`, `prefill` nodes and `decode` nodes, each a process (`node`). A request goes to one
prefill and one decode node at once, and they meet in `handoff`. The `model` then writes from decode's pages alone.

`standalone` runs one node with no supervisor. Such nodes find each other through `registry` and `membership`.
"""
