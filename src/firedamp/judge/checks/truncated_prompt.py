"""`truncated_prompt`: the target counted fewer tokens than the prompt holds, and gave no error."""

import numpy as np

from firedamp.judge.check import Found, Row, RowCheck, register_check
from firedamp.judge.columns import PARTS_ERROR_SHARE, Columns
from firedamp.record.manifest import Manifest

_TRUNCATION_SHARE = 0.01
_TEMPLATE_TOKENS = 64  # of a chat template, which even a new prompt finds in the cache


@register_check
class TruncatedPrompt(RowCheck):
    name = "truncated_prompt"
    order = 13
    forbids = True
    next_step = "Switch truncation off in the engine and the gateway, so that long prompts are refused."

    def find(self, rows: Columns) -> Found:
        costs = rows.manifest.costs
        if costs.estimated:
            return Found(rows.nothing)
        # Some servers leave cached tokens out of their count. Those that could have been cached, such as earlier turns,
        # are expected only of one that says how many were.
        counted = rows["server_prompt_tokens"] + np.nan_to_num(rows["server_cached_tokens"])
        expected = rows["new_tokens"] * (1 - max(costs.error_share, _TRUNCATION_SHARE)) - _TEMPLATE_TOKENS
        sent_before = (rows["prompt_tokens"] - rows["new_tokens"]) * (1 - max(costs.error_share, PARTS_ERROR_SHARE))
        expected += sent_before * (rows.ordinary & (rows["server_cached_tokens"] > 0))
        return Found(rows.answered & (rows["server_prompt_tokens"] > 0) & (counted < expected) & ~rows.fallback)

    def message(self, row: Row, manifest: Manifest, warns: bool) -> str:
        return (
            f"{row['request_id']} was answered from {row['server_prompt_tokens']:,} of its {row['prompt_tokens']:,} "
            "tokens, by the target's own count, with no error. Either the prompt was cut, or that count is wrong."
        )
