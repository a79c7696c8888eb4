"""A tester that falls behind: how that is measured, and what it does to a verdict."""

import pytest
from support import tiny

from firedamp.drive import stalls
from firedamp.drive.stalls import Delay, Stalls
from firedamp.judge.columns import Columns
from firedamp.judge.edge import probes_of
from firedamp.judge.tally import Tally
from firedamp.judge.verdict import summarise
from firedamp.record.rows import Mark
from firedamp.spec.objectives import Drift, Objective

QUICK = {"prompt_tokens": 500, "first_token_s": 0.5, "last_token_s": 1.5, "total_s": 2.0, "server_output_tokens": 101}
SHED = tiny.SILENT | {"status": 429, "refusal": "rate_limit"}
HUNG = tiny.SILENT | {"ending": "deadline", "total_s": 60.0}


def records(count, **fields):
    usual = {"phase": "load", "sent_at": tiny.NOW, "deadline_s": 60.0}
    return [tiny.record(**usual | QUICK | fields) for _ in range(count)]


def judged(rows, **scenario):
    run = tiny.manifest(scenario=tiny.scenario(**scenario))
    tally = Tally.of(tiny.judged(rows[::2], run), run)
    tally.merge(Tally.of(tiny.judged(rows[1::2], run), run))
    return summarise(tally, run, [])


@pytest.mark.parametrize(
    ("objective", "slow", "ours", "too_little"),
    [
        ({"first_token_s": 1}, {}, {"late_s": 0.6}, {"late_s": 5.0, "first_token_s": 1.1}),
        ({"first_token_s": 1}, {"first_token_s": 3.0}, {"first_token_stalled_s": 2.5}, {"first_token_stalled_s": 1.5}),
        ({"total_s": 3}, {"total_s": 6.0}, {"stalled_s": 4.0}, {"stalled_s": 2.0}),
        ({"between_tokens_s": 0.02}, {"last_token_s": 5.5}, {"stalled_s": 4.0}, {"stalled_s": 2.0}),
        ({"useful_share": 0.9}, SHED, {"late_s": 2.0}, {"late_s": 0.01}),
        ({"useful_share": 0.9}, {"stalled_s": 2.0}, SHED, {"own_code": False}),
    ],
)
def test_an_objective_that_turns_on_our_delay_is_neither_met_nor_missed(objective, slow, ours, too_little):
    def verdict(count, fields):
        summary = judged(records(20 - count) + records(count, **slow | fields), objectives=[Objective(**objective)])
        return summary.verdict, [finding.kind for finding in summary.findings], summary.objectives[0].in_doubt

    assert verdict(3, ours) == ("inconclusive", [], 3)
    assert verdict(1, ours) == ("pass", [], 1)
    assert verdict(3, too_little) == ("fail", ["objective_missed"], 0)


def test_a_first_token_read_late_does_not_flatter_the_time_between_tokens():
    bunched = records(20, first_token_s=5.0, last_token_s=5.5, total_s=5.5, first_token_stalled_s=4.5)
    assert judged(bunched, objectives=[Objective(between_tokens_s=0.02)]).verdict == "inconclusive"


@pytest.mark.parametrize(("stalled_s", "verdict"), [(30.0, "inconclusive"), (1.0, "fail")])
def test_a_hang_counts_only_if_the_target_had_its_time(stalled_s, verdict):
    assert judged(records(500) + records(1, **HUNG, stalled_s=stalled_s)).verdict == verdict


def test_a_deadline_that_ran_out_before_the_send_is_no_hang():
    assert judged(records(500) + records(1, **HUNG | {"total_s": 0.01})).verdict == "inconclusive"


def test_a_refusal_that_came_before_we_gave_up_is_no_possible_hang():
    assert judged(records(500) + records(1, **HUNG | SHED, stalled_s=30.0)).verdict == "pass"


@pytest.mark.parametrize(("stalled_s", "probes"), [(30.0, 0), (1.0, 1)])
def test_silence_marks_an_edge_only_if_the_target_had_its_time(stalled_s, probes):
    rows = tiny.judged(records(1, **HUNG, role="audit", phase=None, stalled_s=stalled_s)).rows
    assert len(probes_of(Columns(rows, tiny.manifest()))) == probes


@pytest.mark.parametrize(("stalled_s", "verdict"), [(2.0, "inconclusive"), (0.02, "fail")])
def test_the_wait_for_a_retry_that_we_may_have_caused_is_in_doubt(stalled_s, verdict):
    retried = records(5, attempt=2, waited_s=4.0, first_token_stalled_s=stalled_s, stalled_s=stalled_s)
    assert judged(records(20) + retried, objectives=[Objective(first_token_s=1)]).verdict == verdict


def test_an_answer_that_the_floor_could_not_have_forbidden_is_no_missing_evidence():
    unseen = {"prompt_tokens": 10_000, "first_token_s": 2.0, "first_token_stalled_s": 1.9, "own_code": False}
    assert judged(records(50) + records(1, **unseen, node_fault=True)).verdict == "pass"


def test_no_delay_excuses_a_leak_or_an_answer_under_the_floor():
    behind = {"late_s": 9.0, "stalled_s": 9.0, "first_token_stalled_s": 9.0}
    leak = records(1, marks=[Mark("x", "dye", "bob", None, False)], **behind)
    too_fast = records(1, prompt_tokens=10_000, first_token_s=0.1, own_code=False, **behind)
    assert [finding.kind for finding in judged(records(20) + leak + too_fast).findings] == [
        "foreign_canary",
        "too_fast",
    ]


@pytest.mark.parametrize(
    "unseen",
    [
        {"prompt_tokens": 10_000, "first_token_s": 2.0, "first_token_stalled_s": 1.9, "own_code": False},
        {"total_s": 70.0, "stalled_s": 65.0},
        {"total_s": 70.0},  # a stall at its deadline let it run on, and was over when it came
    ],
)
def test_answers_that_a_stall_kept_from_their_floor_or_deadline_are_missing_evidence(unseen):
    assert judged(records(50) + records(1, **unseen)).verdict == "inconclusive"
    few = judged(records(200) + records(1, **unseen))
    assert (few.verdict, "the floor or deadline of 1 answer" in " ".join(few.not_covered)) == ("pass", True)


@pytest.mark.parametrize(
    ("first", "last", "verdict"),
    [
        ({}, {"late_s": 3.0}, "inconclusive"),
        ({"total_s": 6.0, "stalled_s": 4.0}, {"total_s": 6.0}, "inconclusive"),  # the stall would hide the drift
        ({}, {"total_s": 9.0, "stalled_s": 1.0}, "fail"),
        ({}, {"late_s": 0.05}, "pass"),
    ],
)
def test_drift_must_hold_whatever_our_part_was(first, last, verdict):
    rows = records(100, sent_s=0.0, **first) + records(100, sent_s=9.9, **last)
    assert judged(rows, drift=Drift()).verdict == verdict


class Clock:
    """Stands in for the clock and the event loop, whose timer it turns by hand."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def call_later(self, _, tick, *arguments):
        self.tick = lambda: tick(*arguments)

    def run(self, seconds):
        for _ in range(round(seconds / stalls.TICK_S)):
            self.stall(stalls.TICK_S)

    def stall(self, seconds):
        self.now += seconds
        self.tick()


@pytest.fixture
def clock():
    clock = Clock()
    clock.stalls = Stalls(clock.monotonic)
    clock.stalls.start(clock)
    return clock


def test_a_stall_counts_during_the_upload_and_just_before_a_read_but_not_while_the_target_works(clock):
    clock.stall(7)
    delay = Delay(clock.stalls, 0.0)
    clock.stall(1)
    delay.note_uploaded()
    clock.run(1)
    clock.stall(2)
    assert delay.so_far_s == pytest.approx(3)
    clock.run(1)
    assert delay.so_far_s == pytest.approx(1)
    clock.now += 4  # and before the timer has had its turn
    assert delay.so_far_s == pytest.approx(5)


def test_requests_sent_late_cast_a_fading_doubt_on_those_behind_them(clock):
    doubts_s = [Delay(clock.stalls, late_s).so_far_s for late_s in (2.0, 0.5)]
    for _ in range(3):
        clock.run(4)
        doubts_s.append(Delay(clock.stalls, 0.0).so_far_s)
    assert doubts_s == pytest.approx([0, 1.5, 1, 0, 0])
