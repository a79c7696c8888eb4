import math

import numpy as np
import pytest
from support import tiny
from support.tiny import record

from firedamp.judge.checks.recall import DROP
from firedamp.judge.stats.contrast import Sample, log_evidence
from firedamp.traffic.degeneration import is_degenerate


def answers(found, missed, mark="own_code", **fields):
    return [record(**{mark: at < found} | fields) for at in range(found + missed)]


def lost(records):
    return [finding for finding in tiny.summary(records).findings if finding.kind == "recall_lost"]


def test_own_codes_lost_under_a_fault():
    under = answers(15, 25, faults=["kill-prefill-1"])
    (finding,) = lost(answers(190, 10) + under)
    assert finding.message == "Only 15 of 40 own codes came back under kill-prefill-1, against 190 of 200 when calm."
    assert (finding.severity, finding.requests) == ("fail", [miss.request_id for miss in under[15:]])


def test_needles_lost_at_a_length():
    needled = {"mark": "needle_found", "needle_block": 1}
    (finding,) = lost(answers(57, 3, prompt_tokens=900, **needled) + answers(2, 28, **needled))
    assert "2 of 30 needles came back at 4k to 16k tokens" in finding.message


def test_own_codes_lost_for_good_after_a_fault():
    assert "after recovery-1," in lost(answers(57, 3) + answers(0, 47, calm_period=1))[0].message


def test_brief_faults_of_one_kind_are_pooled():
    brief = [row for at in range(15) for row in answers(0, 1, faults=[f"pause-decode-{at}"])]
    assert "under pause-decode," in lost(answers(95, 5) + brief)[0].message


@pytest.mark.parametrize(
    "under",
    [
        answers(1740, 260),  # surely lower, but by under ten points
        answers(1, 2),  # far lower, on too few
        answers(0, 40, finish_reason=None),
        answers(0, 40, refusal="abort", finish_reason="abort"),
        answers(0, 40, output_tokens=8),
        answers(0, 40, reasoning_chars=500, finish_reason="length"),
    ],
)
def test_what_is_no_loss_of_recall(under):
    for row in under:
        row.faults = ["kill-prefill-1"]
    assert lost(answers(1900, 100) + under) == []


def test_a_model_that_is_poor_when_calm_too_raises_no_alarm():
    assert lost(answers(120, 80) + answers(55, 45, faults=["kill-prefill-1"])) == []


def test_looking_again_and_again_keeps_within_the_budget():
    """At the very edge of what is allowed, with a budget large enough for a sample to measure."""
    chance, budget, runs = np.random.default_rng(0), 0.05, 200
    alarms = 0
    for _ in range(runs):
        calm, group = (np.cumsum(chance.random(400) < rate) for rate in (0.9, 0.8))
        looks = (
            (Sample(calm[n - 1], n - calm[n - 1]), Sample(group[n - 1], n - group[n - 1])) for n in range(10, 401, 30)
        )
        alarms += any(log_evidence(*look, DROP) >= -math.log(budget) for look in looks)
    assert alarms <= budget * runs


@pytest.mark.parametrize(
    ("text", "degenerate"),
    [
        ("Ticket 1a2b " + "!" * 30, True),
        ("Ticket 1a2b" + " the" * 20, True),
        ("Ticket 1a2b" + "\n" * 300, True),
        ("Ticket \ufffd\ufffd 1a2b\ufffd", True),
        ("Ticket 1a2b, cut in two \ufffd", False),
        ("| a | b |\n|" + "-" * 80 + "|\n" + " " * 60 + "x", False),
        ("Ticket 7m4i1t4e5y8o0n4x\n\n" * 20, False),
        ("It cost 1000000000 in all... ha ha ha!", False),
    ],
)
def test_degeneration(text, degenerate):
    assert is_degenerate(text) is degenerate


def test_the_shortest_runs_that_count_are_found_wherever_they_start():
    runs = ["q" * 24, *("abcdefghijkl"[:unit] * 16 for unit in range(2, 13))]
    before = "ZYXWVUTSRQPONMLKJ"
    assert all(is_degenerate(before[:offset] + run) for run in runs for offset in range(len(before)))
