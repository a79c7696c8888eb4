"""What to do about each finding."""

_REPRO = "`firedamp repro` on this run and one of these requests gives the engine's maintainers a way to see it."

NEXT_STEPS = {
    "foreign_canary": f"Keep real traffic off this deployment, and treat any that it has served as exposed. {_REPRO}",
    "over_limit_answered": (
        "Have the gateway refuse prompts beyond the pool now; then upgrade the engine, and give it a pool of twice the "
        "context. If this only warns, correct the stated limit."
    ),
    "too_fast": (
        "Look these requests up in the prefill nodes' logs, to see whether prefill ran. If some replicas really are "
        "that fast, state floor_tokens_per_s in a target file."
    ),
    "truncated_prompt": "Switch truncation off in the engine and the gateway, so that long prompts are refused.",
    "unauthorized_answered": (
        "Make the key check fail closed, also when it is overloaded or can't reach its store, and let no cache of "
        "keys outlive the grace time."
    ),
    "cross_boundary_reuse": (
        "Have the gateway set a cache salt for each group, and see that every router, engine and cache tier behind it "
        "keeps that salt. If this sharing is intended, say so with --sharing."
    ),
    "objective_missed": "Add capacity or lower the load. `firedamp capacity` finds the rate that meets the objectives.",
    "recall_lost": (
        "Read the sample of unproven answers, in the column `answer`. Garbage points to corrupt KV; sound text, to a "
        "model that can't use this length."
    ),
    "error_rate": (
        "Look these requests up in the gateway's and the nodes' logs; the column `error` has what came back. If so "
        "many errors are acceptable, say so with --useful-share."
    ),
    "wrong_usage": (
        "Have the gateway pass the engine's own counts on, streamed and not, and check what callers were billed."
    ),
    "hang": "Look for these requests in the router's and nodes' queues. If they were only slow, raise the deadline.",
    "no_recovery": "Check each node with a long prompt, not its health route, and restart any that is stuck.",
    "false_success": "Have the gateway pass an upstream failure on as an error, not as a finished answer.",
    "slow_refusal": "Refuse such prompts at the gateway, so that they hold no pages while a timeout runs out.",
    "pool_below_context": "Advertise no more than the real limit, or grow the pool to twice the context.",
    "thin_pool_margin": "Grow the pool to twice the context, so that one long prompt doesn't evict all others.",
}
