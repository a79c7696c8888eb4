"""`over_limit_answered`: a prompt beyond the target's limits got an answer."""

from firedamp.judge.check import Found, Row, RowCheck, register_check
from firedamp.judge.columns import Columns
from firedamp.record.manifest import Manifest


@register_check
class OverLimitAnswered(RowCheck):
    name = "over_limit_answered"
    order = 11
    forbids = True
    next_step = (
        "Have the gateway refuse prompts beyond the pool now; then upgrade the engine, and give it a pool of "
        "twice the context. If this only warns, correct the stated limit."
    )

    def find(self, rows: Columns) -> Found:
        read_whole = rows["own_code"] & rows["needle_found"] & (rows["needle_block"] == 0)
        # Our limits say nothing of another model that a gateway fell back to.
        return Found(rows.over_limit & rows.answered & ~rows.fallback, read_whole)

    def message(self, row: Row, manifest: Manifest, warns: bool) -> str:
        limits = manifest.target.limits
        limit = f"{'context' if limits.tokens == limits.context_tokens else 'pool'} of {limits.tokens:,}"
        if warns:
            return (
                f"{row['request_id']} was read whole at {row['prompt_tokens']:,} tokens: the stated {limit} is wrong."
            )
        return f"{row['request_id']} got an answer to {row['prompt_tokens']:,} tokens, beyond the {limit}."
