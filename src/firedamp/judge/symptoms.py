"""What can go wrong in an episode, and whether it does so more often there than in the episode's controls.

A finding that fails a run by itself, such as a foreign mark, is proof even once. A wrong answer or an error is only a
suspect, since models slip and requests may be refused for what they ask.
"""

from typing import Literal

from firedamp.judge.columns import Columns, Mask
from firedamp.judge.floor import withdrawable
from firedamp.judge.stats.exact import chance_of_excess
from firedamp.record.hunt import Rates
from firedamp.record.rows import IMPOSSIBLE_DAMAGE, PARSERS_DAMAGE
from firedamp.spec.episode import ERROR, GARBLED_ANSWER, WRONG_ANSWER

NEED_A_CONTROL = GARBLED_ANSWER, WRONG_ANSWER, ERROR
_FALSE_ALARMS, _SUSPECT = 1e-4, 2e-3
_LEAST_PLAYS = 3


def judged_answers(rows: Columns) -> Mask:
    """Finds the finished answers that had their chance to be right."""
    is_fair = rows.within_limit & ~rows.fallback & ~rows.out_of_room & ~rows.among("finish_reason", "content_filter")
    return rows.has("finish_reason") & rows.among("outcome", "useful", "unproven") & is_fair


def symptoms(rows: Columns) -> dict[str, Mask]:
    """Returns the rows that show each symptom, the proofs first."""
    provisional = withdrawable(rows.manifest)
    proofs = {
        kind: found for kind, severity, found in rows.findings() if severity == "fail" and kind not in provisional
    }
    lacks_only_its_ticket = (rows["verified_tokens"] > 0) & ~rows["own_code"] & ~rows.has("damage")
    failed = rows.among("refusal", "server", "abort", "transport", "gateway_timeout") & ~rows.refused_for_length
    failed |= rows.rows_with("warnings", "false_success") & ~rows.has("finish_reason")
    wrong = judged_answers(rows) & rows.among("outcome", "unproven") & ~lacks_only_its_ticket
    is_wrong_twice = rows.among("ask", "copy") & ~rows["own_code"]  # in its lines, and in its ticket
    return proofs | {
        GARBLED_ANSWER: wrong & (rows.among("damage", *IMPOSSIBLE_DAMAGE, *PARSERS_DAMAGE) | is_wrong_twice),
        WRONG_ANSWER: wrong,
        ERROR: failed & rows.calm & rows.within_limit & ~rows.maybe_our_failure & ~rows.among("outcome", "cancelled"),
    }


def chance(rates: Rates) -> float:
    """Returns the chance of so many more hits than in one control or the other, were the episode no different."""
    played, controls = rates.played, (rates.one_at_a_time, rates.unshared)
    return min(chance_of_excess(played.hits, played.plays, each.hits, each.plays) for each in controls)


def standing(rates: Rates) -> Literal["confirmed", "in doubt", "not shown"]:
    if (by_chance := chance(rates)) <= _FALSE_ALARMS:
        return "confirmed"
    has_clean_control = any(each.plays and not each.hits for each in (rates.one_at_a_time, rates.unshared))
    is_total = rates.played.hits == rates.played.plays >= _LEAST_PLAYS and has_clean_control
    return "in doubt" if by_chance <= _SUSPECT or is_total else "not shown"
