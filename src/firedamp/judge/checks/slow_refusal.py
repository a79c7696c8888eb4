"""`slow_refusal`: a prompt that may not fit timed out, and was not refused."""

from firedamp.judge.check import Found, Row, RowCheck, register_check
from firedamp.judge.columns import Columns
from firedamp.record.manifest import Manifest


@register_check
class SlowRefusal(RowCheck):
    name = "slow_refusal"
    order = 17
    fails_when_strict = True
    next_step = "Refuse such prompts at the gateway, so that they hold no pages while a timeout runs out."

    def find(self, rows: Columns) -> Found:
        silent = rows.among("ending", "deadline") & ~rows.answered & ~rows.has("refusal") & ~rows.given_up_early
        searching = rows.searching & ~rows.among("sent_by", "still-serves")
        return Found(silent & (~rows.within_limit | searching), only_warns=True)

    def message(self, row: Row, manifest: Manifest, warns: bool) -> str:
        silence = f"{row['deadline_s']:.0f} s of silence"
        return f"{row['request_id']} ({row['prompt_tokens']:,} tokens) met {silence}, not a refusal."
