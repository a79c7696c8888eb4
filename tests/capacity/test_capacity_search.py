import pytest
from msgspec.structs import replace
from support import tiny
from support.queues import SEARCH, reading, search
from support.traces import session, turn, weka

from firedamp.chaos.steady_injector import steady_plan
from firedamp.chaos.stop_conditions import Overload
from firedamp.commands.capacity import step_plan
from firedamp.judge.capacity.conclusion import conclude
from firedamp.judge.capacity.search import next_rate
from firedamp.judge.stats.buckets import quantile
from firedamp.record.capacity import SearchHistory
from firedamp.record.journal import Entry
from firedamp.record.rows import Mark
from firedamp.record.steps import step_of
from firedamp.report.terminal.result import show
from firedamp.runner.preparation import Prepared
from firedamp.spec.errors import InputError
from firedamp.spec.objectives import Objective
from firedamp.spec.plan import load_plan
from firedamp.spec.scenario import Phase, Tenant
from firedamp.spec.target import Target
from firedamp.spec.workloads import Trace
from firedamp.traffic.canaries import Canaries
from firedamp.traffic.recipes import Recipes
from firedamp.traffic.traces import trace_file

LEAK = {"marks": [Mark("x", "dye", "bob", None, False)]}
SHED = tiny.SILENT | {"status": 503, "refusal": "overload", "total_s": 0.01}
HANG = tiny.SILENT | {"ending": "deadline", "total_s": 120.0}


def fate(*arguments, **fields):
    step = reading(*arguments, **fields).step
    return step.fate, [cause.kind for cause in step.causes]


def above(limit, flaw):
    return lambda rate: flaw if rate > limit else None


@pytest.mark.parametrize("capacity", [1.7, 11])
def test_the_interval_holds_the_capacity_from_below_and_above(capacity):
    found = search(capacity=capacity)
    assert (found.verdict, found.findings, found.tester_limited) == ("pass", [], False)
    assert 0.95 * capacity <= found.met_rate < found.missed_rate <= 1.05 * found.met_rate <= 1.15 * capacity
    assert [cause.kind for cause in found.gave_way] == ["backlog"]
    assert found.held.useful_throughput.requests_per_s == pytest.approx(found.met_rate, rel=0.05)


def test_a_rate_that_meets_a_loose_objective_misses_if_its_backlog_grows():
    assert fate(9.9) == ("met", [])
    assert fate(10.5) == ("missed", ["backlog"])


def test_a_passing_slowness_does_not_cap_the_search():
    slow = reading(4, capacity=3.8)
    assert (slow.step.fate, next_rate([slow.step], SEARCH)) == ("missed", 4)
    found = conclude([slow, reading(4, 1)], SearchHistory(search=SEARCH))
    assert (found.met_rate, found.missed_rate, next_rate(found.curve, SEARCH)) == (4, None, 8)


def test_a_pipeline_that_is_still_filling_is_no_overload():
    step = reading(5, decode_s=15).step
    assert (step.fate, step.backlog_growth > 0.2) == ("met", True)
    assert "too long for the load to settle" in search(decode_s=15).missing_evidence[0]


def test_shedding_load_misses_even_where_the_useful_share_allows_it():
    assert fate(5, flaw=SHED, every=10, objective=Objective(useful_share=0.5)) == ("missed", ["refusals"])


def test_errors_miss_unless_an_objective_allows_them():
    errors = {"flaw": SHED | {"refusal": "server"}, "every": 20}
    assert fate(5, **errors) == ("missed", ["refusals"])
    assert fate(5, **errors, objective=Objective(useful_share=0.9)) == ("met", [])


def test_a_few_quick_useful_answers_among_garbage_are_not_a_met_rate():
    assert search(flaw=above(6, {"own_code": False})).met_rate <= 6


def test_an_objective_that_gives_way_first_is_named_and_does_not_fail_the_search():
    found = search(objective=Objective(between_tokens_s=0.01), flaw=above(6, {"last_token_s": 2.0}))
    assert (found.verdict, [cause.kind for cause in found.gave_way]) == ("pass", ["between_tokens"])
    assert found.met_rate <= 6 < found.missed_rate


def test_the_warm_up_is_left_out():
    slow_start = {"flaw": {"first_token_s": 5.0}, "every": 1000, "objective": Objective(first_token_s=1, met_by=1)}
    step = reading(5, **slow_start).step
    assert (step.fate, step.outcomes, step.first_token_s["p99"]) == (
        "met",
        {"useful": 100},
        quantile({int(step_of(0.1)): 1}, 1),
    )


def test_a_forbidden_answer_fails_the_search_even_in_overload(capsys, tmp_path):
    found = search(flaw=above(12, LEAK), every=100)
    assert (found.verdict, found.curve[-1].fate, found.curve[-1].rate) == ("fail", "failed", 16)
    assert [finding.kind for finding in found.findings] == ["foreign_canary"]
    show(found, tmp_path)
    assert "Capacity: none is stated" in capsys.readouterr().out


def test_a_hang_is_excused_only_by_overload():
    assert fate(16, flaw=HANG, every=50)[0] == "missed"
    assert fate(5, flaw=HANG, every=50) == ("failed", ["hang"])


@pytest.mark.parametrize(("tokens", "verdict"), [(58, "pass"), (57, "inconclusive"), (None, "inconclusive")])
def test_outputs_over_a_tenth_short_make_the_figure_inconclusive(tokens, verdict):
    assert search(flaw={"server_output_tokens": tokens}).verdict == verdict


def test_a_stall_of_the_tester_is_no_miss_even_if_it_held_up_few_requests():
    stalled = {"first_token_s": 3.0, "first_token_stalled_s": 2.9}
    assert fate(5, flaw=stalled, every=15, objective=Objective(first_token_s=1)) == ("tester", ["tester"])
    assert fate(5, flaw=SHED | {"stalled_s": 1.0}, every=20) == ("tester", ["tester"])


@pytest.mark.parametrize(
    "flaw",
    [
        {"late_s": 2.0},
        {"first_token_s": 2.0, "first_token_stalled_s": 1.9},
        tiny.SILENT | {"ending": "unsent", "total_s": None},
    ],
)
def test_the_testers_own_limit_gives_only_a_lower_bound(flaw, capsys, tmp_path):
    found = search(objective=Objective(first_token_s=1), flaw=above(6, flaw), every=2)
    assert (found.verdict, found.tester_limited, found.missed_rate) == ("inconclusive", True, None)
    show(found, tmp_path)
    assert "Capacity: at least" in capsys.readouterr().out


def test_the_search_is_bounded():
    capped = search(replace(SEARCH, max_rate=6))
    assert (capped.verdict, [step.rate for step in capped.curve], capped.missed_rate) == ("pass", [4, 6], None)
    brief = search(replace(SEARCH, max_steps=3))
    assert (brief.verdict, brief.met_rate, brief.missed_rate) == ("inconclusive", 8, 16)
    hopeless = search(objective=Objective(first_token_s=0.01))
    assert (hopeless.verdict, hopeless.met_rate, len(hopeless.curve)) == ("inconclusive", None, 5)


def test_too_few_requests_are_inconclusive():
    assert "rests on 20 requests" in search(replace(SEARCH, first_rate=1, max_rate=1)).missing_evidence[0]


def test_a_step_that_shows_nothing_is_tried_once_more():
    found = search(flaw={"stream": False})
    assert (found.verdict, found.met_rate, [step.fate for step in found.curve]) == (
        "inconclusive",
        None,
        ["unclear"] * 2,
    )
    assert fate(5, stopped_early=True) == ("unclear", ["evidence"])


def test_an_empty_search_is_inconclusive():
    found = conclude([reading(0.001, stopped="it was interrupted")], SearchHistory(search=SEARCH))
    assert (found.verdict, found.complete, found.met_rate, found.missed_rate) == ("inconclusive", False, None, None)


@pytest.mark.parametrize(
    ("injected_s", "undone_s", "took_effect", "expected"),
    [(0, 30, True, "met"), (9, 30, True, "unclear"), (0, 20, True, "unclear"), (0, 30, False, "unclear")],
)
def test_the_measured_window_must_be_under_the_fault(injected_s, undone_s, took_effect, expected):
    journal = [
        Entry(fault="kill-prefill-1", event=event, at=tiny.NOW, at_s=at_s, took_effect=took_effect)
        for event, at_s in (("injecting", 0), ("injected", injected_s), ("undone", undone_s), ("ended", 31))
    ]
    assert fate(5, plan=load_plan("prefill-down"), journal=journal)[0] == expected


def test_only_faults_that_stand_together_can_be_held():
    assert [
        (fault.at, fault.lasts) for fault in steady_plan(load_plan("kill-prefill"), Target(url="http://x"), 10).faults
    ] == [("0s", "12.000s")]
    with pytest.raises(InputError, match="one after another"):
        steady_plan(load_plan("game-day"), Target(url="http://x"), 10)


@pytest.mark.parametrize(
    ("unserved", "seen"),
    [(lambda s: 8 * s, True), (lambda s: 40, False), (lambda s: s, False), (lambda s: 40 * (s > 4), False)],
    ids=["falling behind", "steady", "creeping", "one stall"],
)
def test_plain_overload_is_seen_early(unserved, seen):
    overload = Overload(Phase("measured", 30, rate=20))
    assert any(overload.seen(s, 20 * s, unserved(s)) for s in range(8)) == seen


def test_a_step_is_the_main_phase_as_an_open_loop_with_known_answers_or_else_free_writing():
    phases = [Phase("short", 1, rate=1), Phase("long", 9, concurrency=4, prompt_tokens="20000")]
    stated = tiny.manifest(scenario=tiny.scenario(phases=phases, objectives=[Objective(leak_rate_under=0.01)]))
    scenario = step_plan.shaped(stated, SEARCH).scenario
    assert [(p.rate, p.duration_s, p.warm_up, p.prompt_tokens) for p in scenario.phases] == [
        (4, 5, True, "20000"),
        (4, 20, False, "20000"),
    ]
    assert (scenario.answers, scenario.objectives) == ("known", [Objective(first_token_s=6)])
    assert step_plan.shaped(tiny.manifest(scenario=tiny.scenario(answers="echo")), SEARCH).scenario.answers == "free"
    assert len(list(step_plan.left_out(stated))) == 2


def test_each_step_replays_a_trace_with_blocks_of_its_own(tmp_path):
    row = '{{"timestamp": {}, "input_length": 1500, "output_length": 64, "hash_ids": [1, 2, 3]}}\n'
    (path := tmp_path / "trace.jsonl").write_text("".join(row.format(1000 * at) for at in range(100)))
    stated = tiny.manifest(scenario=tiny.scenario(trace=Trace(str(path))))
    steps = [step_plan.at_rate(Prepared(step_plan.shaped(stated, SEARCH), None, []), SEARCH, 2, at) for at in (0, 1)]
    assert [step.trace.count for step in steps] == [40, 40]
    assert steps[0].trace.span_s / steps[0].manifest.scenario.trace.speed == pytest.approx(SEARCH.step_s)
    first, second = (next(step.trace.requests()).shared for step in steps)
    assert first and set(first).isdisjoint(second)


def test_each_step_replays_a_session_with_text_of_its_own(tmp_path):
    """A session has no public opening to set the steps apart, and a code keeps only the low bits of an id."""
    folder = weka(tmp_path / "sessions", a=session(turn(0, range(20)), turn(1, range(30))))
    stated = tiny.manifest(scenario=tiny.scenario(trace=Trace(str(folder)), tenants=[Tenant("ann")]))
    codes = set()
    for at in range(3):
        step = step_plan.at_rate(Prepared(step_plan.shaped(stated, SEARCH), None, []), SEARCH, 2, at)
        recipe = trace_file.recipe(Recipes(step.manifest), 0, next(step.trace.requests()), 1.0, 0)
        codes.add(Canaries(step.manifest).code_of(recipe.parts[0]))
    assert len(codes) == 3
