import numpy as np
import pytest
from msgspec.structs import replace
from support import queues, tiny

from firedamp.judge.columns import Columns
from firedamp.judge.compare.comparison import compare
from firedamp.judge.compare.entries import RunFigures, run_entry, search_entry
from firedamp.judge.stats.intervals import SECTIONS, estimate
from firedamp.record.rows import Mark
from firedamp.report.terminal.comparison import show
from firedamp.spec.scenario import Phase

LEAK = {"marks": [Mark("x", "dye", "bob", None, False)]}


def entry(name, took_s=1.0, count=200, noise=0.02, flaw=None, stopped=None, **scenario):
    """A closed loop of one."""
    run = tiny.manifest(scenario=tiny.scenario(**scenario), floor="off", stopped=stopped)
    times_s = took_s * np.random.default_rng(list(name.encode())).lognormal(0, noise, count)
    records = [
        tiny.record(phase="load", sent_s=end_s - each, first_token_s=each / 2, total_s=each, **(flaw or {}))
        for each, end_s in zip(times_s.tolist(), times_s.cumsum().tolist(), strict=True)
    ]
    figures = RunFigures()
    figures.count(Columns(tiny.judged(records, run).rows, run))
    return run_entry(name, tiny.summary(records, run), run, figures)


def ranks(*entries):
    return [each.rank for each in compare(entries).entries]


def shown(capsys, *entries):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "80")
        show(compare(entries, 0.1))
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    return " ".join(text.split())


def test_like_runs_are_ranked_and_those_with_no_clear_difference_tie():
    assert ranks(entry("slow", 2), entry("a"), entry("b")) == [3, 1, 1]


def test_figures_and_changes_have_intervals():
    comparison = compare([entry("a"), entry("b", 2)])
    total, change = comparison.entries[1].figures["total_p50_s"], comparison.contrasts[0].changes["useful_per_s"]
    assert 1.95 < total.low < 2 < total.high < 2.05
    assert -0.55 < change.low < -0.5 < change.high < -0.45


def test_intervals_hold_for_answers_that_are_correlated_in_time():
    noise = np.random.default_rng(1).normal(size=(2000, 400))
    for at in range(1, len(noise)):
        noise[at] += 0.99 * noise[at - 1]
    figures = [estimate(100 + run.mean(), (100 + run.reshape(SECTIONS, -1).mean(axis=1)).tolist()) for run in noise.T]
    assert np.mean([figure.low < 100 < figure.high for figure in figures]) > 0.93


def test_a_run_that_failed_is_never_ranked_as_faster(capsys):
    entries = entry("a"), entry("leaky", 0.1, flaw=LEAK), entry("b", 2)
    assert ranks(*entries) == [1, None, 2]
    assert compare(entries).contrasts[0].changes == {}
    text = shown(capsys, *entries)
    assert "fail: foreign_canary" in text
    assert "better" not in text


def test_an_inconclusive_run_is_marked_and_not_ranked(capsys):
    entries = entry("a"), entry("cut", 0.5, stopped="it was interrupted")
    assert ranks(*entries) == [None, None]
    assert "inconclusive: The run was cut short" in shown(capsys, *entries)


def test_other_workloads_are_not_ranked_and_the_difference_is_named(capsys):
    entries = entry("a"), entry("b", 0.5, output_tokens="32", phases=[Phase("load", 10, concurrency=2)])
    assert ranks(*entries) == [None, None]
    assert compare(entries).contrasts[0].changes == {}
    assert "they differ in output_tokens, lengths, pace" in shown(capsys, *entries)


@pytest.mark.parametrize("order", [1, -1])
def test_across_scopes_the_difference_is_the_cost_of_isolation(order, capsys):
    entries = [entry("open", sharing="everyone"), entry("apart", 2, sharing="user")][::order]
    (cost,) = compare(entries).contrasts
    assert (ranks(*entries), cost.relation, entries[cost.entry].name) == ([None, None], "isolation", "apart")
    assert cost.changes["useful_per_s"].value == pytest.approx(-0.5, abs=0.02)
    text = shown(capsys, *entries)
    assert "The cost of isolation: user against everyone" in text
    assert "not tested" in text


@pytest.mark.parametrize(
    ("candidate", "status"),
    [
        ({}, 0),
        ({"took_s": 0.5}, 0),
        ({"took_s": 1.03}, 0),
        ({"took_s": 1.3}, 1),
        ({"took_s": 0.5, "flaw": LEAK}, 1),
        ({"took_s": 1.1}, 3),
        ({"count": 20}, 3),
        ({"count": 0}, 3),
        ({"flaw": {"stream": False}}, 3),
        ({"stopped": "it was interrupted"}, 3),
        ({"sharing": "everyone"}, 3),
        ({"prompt_tokens": "2k"}, 3),
    ],
    ids=str,
)
def test_the_gate(candidate, status):
    entries = entry("base"), entry("candidate", **candidate)
    assert compare(entries, 0.1).exit_status == status
    assert compare(entries).exit_status == 0


def test_a_baseline_that_failed_gates_nothing():
    assert compare([entry("base", flaw=LEAK), entry("candidate")], 0.1).exit_status == 3


def test_searches_are_compared_by_their_intervals(capsys):
    def searched(capacity, settings=queues.SEARCH):
        found = queues.search(settings, capacity=capacity)
        return search_entry(f"at {capacity}", found, queues.reading(settings.first_rate).manifest)

    base, slower, capped = searched(10), searched(7), searched(10, replace(queues.SEARCH, first_rate=2, max_rate=5))
    assert ranks(base, slower) == [1, 2]
    assert [compare([base, other], 0.1).exit_status for other in (base, slower, capped, entry("run"))] == [0, 1, 3, 3]
    assert "5 or more" in shown(capsys, base, capped)
