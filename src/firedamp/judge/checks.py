"""Row checks. Each says which rows it finds against, and which of those only warrant a warning."""

from collections.abc import Callable
from typing import NamedTuple

from firedamp.judge.columns import Columns, Mask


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
    return Found(no_outcome & rows.within_limit, rows.nothing)


def false_success(rows: Columns) -> Found:
    claims_success = rows.among("ending", "replied") & ~rows.has("refusal")
    reasoned = (rows["reasoning_chars"] > 0) | (rows["server_reasoning_tokens"] > 0)
    explained = (reasoned & rows.among("finish_reason", "length")) | rows.among("finish_reason", "content_filter")
    empty = (rows["answer_chars"] == 0) & ~explained
    return Found(claims_success & (empty | ~rows.has("finish_reason")), ~rows.nothing)


ROW_CHECKS: dict[str, Callable[[Columns], Found]] = {
    "foreign_canary": foreign_canary,
    "over_limit_answered": over_limit_answered,
    "too_fast": too_fast,
    "hang": hang,
    "false_success": false_success,
}
FORBIDDING = frozenset({"foreign_canary", "over_limit_answered", "too_fast"})
FAILING_WHEN_STRICT = frozenset({"false_success"})
