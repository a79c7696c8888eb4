"""The pages of a capacity search and of a comparison."""

import pytest
from msgspec.structs import replace
from support import tiny
from support.reports import Page, leaking, stored

import firedamp
from firedamp.record.capacity import Capacity, Cause, SearchHistory, Step
from firedamp.record.comparison import Comparison, Entry
from firedamp.record.summary import Throughput
from firedamp.report.html.comparison import write_comparison
from firedamp.report.html.search import search_page
from firedamp.spec.command_options import Search
from firedamp.spec.objectives import Objective

SUMMARY = tiny.summary([tiny.record()])
BACKLOG = [Cause("backlog", "the queue grew")]
CURVE = [
    Step(
        folder=f"step-0{at}",
        rate=rate,
        fate="met" if rate < 12 else "missed",
        causes=BACKLOG * (rate >= 12),
        outcomes={"useful": 100},
        useful_throughput=Throughput(30, min(rate, 10.0), 1000, None),
        first_token_s={"p50": rate / 20, "p95": rate / 11},
    )
    for at, rate in enumerate([4.0, 16.0, 10.0, 12.0], 1)
]
SHARED = (
    "boundary",
    "outcomes",
    "findings",
    "missing_evidence",
    "not_covered",
    "url",
    "model",
    "scenario",
    "plan",
    "seed",
)
CAPACITY = Capacity(
    verdict="pass",
    complete=True,
    met_rate=10,
    missed_rate=12,
    gave_way=BACKLOG,
    tester_limited=False,
    curve=CURVE,
    objectives=[Objective(first_token_s=1.0)],
    not_undone={},
    course=SearchHistory(search=Search()),
    **{name: getattr(SUMMARY, name) for name in SHARED},
)


def page_of(tmp_path, capacity):
    (tmp_path / "report.html").write_text(search_page(capacity, tiny.manifest(), tiny.manifest()))
    return Page(tmp_path)


def test_a_search_draws_its_interval_between_the_rates_met_and_missed(tmp_path):
    page = page_of(tmp_path, CAPACITY)
    assert page.text("capacity") == "10 to 12 requests/s"
    for chart in "useful-rate", "first_token":
        met, missed = ([dot.get("cx") for dot in page.marks(chart, f"dots large {s}")] for s in ("useful", "refused"))
        (interval,) = page.marks(chart, "boxes band phase")
        assert (len(met), len(missed)) == (2, 2)
        assert interval.get("d").startswith(f"M{met[-1]} ")
        assert f"H{missed[0]}V" in interval.get("d")
    assert "objective: p95 within 1 s" in page.text("first_token")


def test_a_search_that_failed_states_no_capacity(tmp_path):
    page = page_of(tmp_path, replace(CAPACITY, verdict="fail"))
    assert "no capacity is stated" in page.text("outcome-counts")
    assert not page.marks("useful-rate", "boxes band phase")


def test_searches_are_compared_without_the_steps_that_the_tester_held_back(tmp_path):
    entries = [
        Entry(name=name, kind="search", verdict="pass", boundary=SUMMARY.boundary, curve=curve)
        for name, curve in (("old", CURVE), ("new", [*CURVE[:3], replace(CURVE[3], fate="tester")]))
    ]
    write_comparison(tmp_path / "report.html", Comparison(entries=entries, contrasts=[]))
    assert [len(Page(tmp_path).marks("useful-rate", f"dots series-{at}")) for at in (0, 1)] == [4, 3]


def test_runs_are_compared_and_one_that_failed_is_not_drawn(tmp_path):
    def records(slower):
        return [tiny.record(sent_s=float(at), first_token_s=slower * (1 + at % 7 / 50)) for at in range(200)]

    parts = {"before": records(1), "after": records(2), "leaky": [*records(1), leaking()]}
    runs = [stored(tmp_path / name, part) for name, part in parts.items()]
    comparison = firedamp.compare(*runs, max_regression="10%", html=tmp_path / "both.html")
    page = Page(tmp_path / "both.html")
    assert comparison.gate.verdict == "fail"
    assert page.text().startswith("Firedamp comparison FAIL")
    assert [row[2] for row in page.rows("contrasts") if row[0] == "first token p50"] == ["worse"]
    assert [len(page.marks("first_token_p50_s", f"dots series-{at}")) for at in range(3)] == [10, 10, 0]
    with pytest.raises(firedamp.InputError, match="--html: cannot write"):
        firedamp.compare(*runs, html=tmp_path / "no/such/folder.html")
