"""`wrong_usage`: the target's token counts can't be right."""

from firedamp.judge.check import Found, Row, RowCheck, register_check
from firedamp.judge.columns import Columns
from firedamp.record.manifest import Manifest


@register_check
class WrongUsage(RowCheck):
    name = "wrong_usage"
    order = 18
    next_step = (
        "Have the gateway pass the engine's own counts on, streamed and not, and check what callers were billed."
    )

    def find(self, rows: Columns) -> Found:
        disputed = rows.among("request_id", *(request for each in rows.manifest.miscounts for request in each.requests))
        return Found(rows.prompt_miscounted | rows.output_miscounted | disputed)

    def message(self, row: Row, manifest: Manifest, warns: bool) -> str:
        if any(row["request_id"] in miscount.requests for miscount in manifest.miscounts):
            return " ".join(
                f"{miscount.of.capitalize()}s of one length were counted as {miscount.streamed_tokens:,} tokens "
                f"streamed, and as {miscount.unstreamed_tokens:,} unstreamed ({' and '.join(miscount.requests)})."
                for miscount in manifest.miscounts
            )
        kinds = "prompt", "cached", "output", "reasoning"
        counted = ", ".join(f"{count:,} {kind}" for kind in kinds if (count := row[f"server_{kind}_tokens"]))
        return (
            f"{row['request_id']} was counted as {counted} tokens. It sent about {row['prompt_tokens']:,}, and got "
            f"{row['answer_chars']:,} characters of a budget of {row['output_tokens']:,} tokens."
        )
