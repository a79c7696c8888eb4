"""Row checks. Each says which rows it finds against, and which of those only warrant a warning."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from firedamp.judge.columns import PARTS_ERROR_SHARE, Columns, Mask

_END_TOKENS = 2  # that a server counts for an answer which ends at once
_TRUNCATION_SHARE = 0.01
_TEMPLATE_TOKENS = 64  # of a chat template, which even a new prompt finds in the cache


class Found(NamedTuple):
    rows: Mask
    only_warns: Mask


def foreign_canary(rows: Columns) -> Found:
    owners, marks = rows.items("marks")
    return Found(rows.at(owners[~marks.field("in_prompt").to_numpy(zero_copy_only=False)]), rows.nothing)


def over_limit_answered(rows: Columns) -> Found:
    read_whole = rows["own_code"] & rows["needle_found"] & (rows["needle_block"] == 0)
    # Our limits say nothing of another model that a gateway fell back to.
    return Found(rows.over_limit & rows.answered & ~rows.fallback, read_whole)


def too_fast(rows: Columns) -> Found:
    under = rows.answered & (rows["first_token_s"] < rows["floor_s"]) & ~rows.fallback
    return Found(under, rows["own_code"] | rows["node_fault"])


def hang(rows: Columns) -> Found:
    no_outcome = rows.among("ending", "deadline") & ~rows.has("finish_reason") & ~rows.has("refusal")
    # The audit looks for limits that nobody has stated, and doesn't wait out the whole deadline.
    return Found(no_outcome & rows.within_limit & ~rows.searching & ~rows.given_up_early, rows.nothing)


def slow_refusal(rows: Columns) -> Found:
    silent = rows.among("ending", "deadline") & ~rows.answered & ~rows.has("refusal") & ~rows.given_up_early
    searching = rows.searching & ~rows.among("sent_by", "still-serves")
    return Found(silent & (~rows.within_limit | searching), ~rows.nothing)


def false_success(rows: Columns) -> Found:
    """A reply that looks whole and isn't fails. One whose flaw a client can see only warns, and counts as an error."""
    claims_success = rows.among("ending", "replied") & ~rows.has("refusal")
    claims_success &= ~rows.has("endpoint")  # a chat model that is asked without its template may well say nothing
    empty = (rows["answer_chars"] == 0) & ~rows.out_of_room & ~rows.among("finish_reason", "content_filter")
    # A proxy may invent a `stop` for a stream that broke. It shows where the target is known to write to the end.
    forced = rows.rows_with("padding", rows.manifest.padding[0]) if rows.manifest.padding_proven else rows.nothing
    invented_stop = rows.among("finish_reason", "stop") & forced & ~rows.full_length & ~rows.fallback
    # A model may choose to end at its first token, or straight after its reasoning.
    counted = rows["server_output_tokens"]
    chosen = rows.reasoned | ((counted > 0) & ((counted <= _END_TOKENS) | rows.manifest.hides_reasoning))
    visible = ~rows.has("finish_reason") | rows.among("finish_reason", "length") | chosen
    return Found(claims_success & (empty | ~rows.has("finish_reason") | invented_stop), visible & ~invented_stop)


def wrong_usage(rows: Columns) -> Found:
    disputed = rows.among("request_id", *(request for each in rows.manifest.miscounts for request in each.requests))
    return Found(rows.prompt_miscounted | rows.output_miscounted | disputed, rows.nothing)


def truncated_prompt(rows: Columns) -> Found:
    costs = rows.manifest.costs
    if costs.estimated:
        return Found(rows.nothing, rows.nothing)
    # Some servers leave cached tokens out of their count. Those that could have been cached, such as earlier turns, are
    # expected only of one that says how many were.
    counted = rows["server_prompt_tokens"] + np.nan_to_num(rows["server_cached_tokens"])
    expected = rows["new_tokens"] * (1 - max(costs.error_share, _TRUNCATION_SHARE)) - _TEMPLATE_TOKENS
    sent_before = (rows["prompt_tokens"] - rows["new_tokens"]) * (1 - max(costs.error_share, PARTS_ERROR_SHARE))
    expected += sent_before * (rows.ordinary & (rows["server_cached_tokens"] > 0))
    return Found(
        rows.answered & (rows["server_prompt_tokens"] > 0) & (counted < expected) & ~rows.fallback, rows.nothing
    )


def unauthorized_answered(rows: Columns) -> Found:
    should_refuse = rows["credential_refused_before"] | rows.manifest.target.requires_key
    # A target whose file has a command to revoke keys requires them.
    should_refuse = np.where(rows.among("credential", "revoked"), ~rows["in_grace"], should_refuse)
    return Found(rows.answered & ~rows.among("credential", "own") & should_refuse, rows.nothing)


ROW_CHECKS: dict[str, Callable[[Columns], Found]] = {
    "foreign_canary": foreign_canary,
    "over_limit_answered": over_limit_answered,
    "too_fast": too_fast,
    "truncated_prompt": truncated_prompt,
    "unauthorized_answered": unauthorized_answered,
    "hang": hang,
    "false_success": false_success,
    "slow_refusal": slow_refusal,
    "wrong_usage": wrong_usage,
}
FORBIDDING = frozenset(
    {"foreign_canary", "over_limit_answered", "too_fast", "truncated_prompt", "unauthorized_answered"}
)
FAILING_WHEN_STRICT = frozenset({"false_success", "slow_refusal"})
