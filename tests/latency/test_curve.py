"""A step's point on the curve, and the pages and files that show it."""

import csv

import pytest
from latency.test_figures import stream
from msgspec.structs import replace
from support import tiny
from support.reports import Page, stored

import firedamp
from firedamp.record.capacity import SearchHistory
from firedamp.record.search_folder import SearchFolder, step_name
from firedamp.report.terminal.result import show
from firedamp.spec.command_options import Search
from firedamp.spec.objectives import Objective
from firedamp.spec.scenario import Phase
from firedamp.spec.target import Gpus

GPUS = Gpus(2, 3.6)


def search(path, gpus=GPUS, labels=(), unproven_every=0, starved=0):
    """Steps of 16 to 64 users, each of whom gets 101 tokens every 4 s. At 64 their first tokens are late."""
    (folder := SearchFolder(path)).create()
    for at, users in enumerate([16, 32, 64]):
        phases = [Phase("warm-up", 6, concurrency=users, warm_up=True), Phase("measured", 21, concurrency=users)]
        scenario = tiny.scenario(phases=phases, objectives=[Objective(first_token_s=1.2)])
        fields = {"scenario": scenario, "target": replace(tiny.manifest().target, gpus=gpus), "labels": dict(labels)}
        late = {"first_token_s": 1.4 + at / 100, "last_token_s": 3.9} if users == 64 else {}
        records = [
            stream(sent_s=sent_s, phase="warm-up" if sent_s < 6 else "measured", **late)
            for sent_s in range(0, 27, 4)
            for _ in range(users)
        ]
        records += [stream(phase="warm-up", sent_s=1, first_token_s=28, total_s=30) for _ in range(starved)]
        for record in records[::unproven_every] if unproven_every else ():
            record.damage = "wrong_line"
        stored(path / step_name(at), tiny.judged(records, tiny.manifest(**fields)).rows, **fields)
    settings = Search(draws_curve=True, precision=1.0)
    folder.write(SearchHistory(search=settings, steps=[step_name(at) for at in range(3)], stopped=None))
    return firedamp.rejudge(path)


def test_a_point_counts_the_tokens_that_fell_within_the_step_and_prices_them(tmp_path):
    found = search(tmp_path)
    assert (found.verdict, found.met_rate, found.missed_rate) == ("pass", 32, 64)
    point = found.held.point
    assert point.user_tokens_per_s == pytest.approx(50, rel=0.006)
    assert (point.tokens_per_s, point.gpu_tokens_per_s) == pytest.approx((32 * 101 / 4, 404))
    assert point.cost_per_million_tokens == pytest.approx(1000 / 404)


def test_only_verified_answers_count(tmp_path):
    assert search(tmp_path, unproven_every=4).held.point.tokens_per_s == pytest.approx(24 * 101 / 4)


def test_a_user_who_waits_from_the_warm_up_through_the_whole_step_makes_it_miss(tmp_path):
    found = search(tmp_path, starved=1)
    assert (found.met_rate, found.curve[0].causes[0].detail[:16]) == (None, "1 user(s) waited")


def test_the_text_and_the_table_give_one_figure_for_one_step(tmp_path, capsys):
    show(search(tmp_path), tmp_path)
    printed = " ".join(capsys.readouterr().out.split())
    assert "p95 of the first token was 1.42 s, over the objective of 1.2 s" in printed
    assert "on time/s TTFT p50 p95 fate" in printed and "03 64 320 0 0 0 0 1.42 s 1.42 s missed" in printed
    assert "tokens/s, within the objectives" in printed
    assert "404 for each GPU, 808 in all; a million of them, in verified answers, cost 2.48" in printed


def test_the_page_marks_the_limit_on_the_curve(tmp_path):
    search(tmp_path)
    page = Page(tmp_path)
    for chart in "frontier", "cost":
        met, missed, limit = (
            page.marks(chart, f"dots {style}") for style in ("large series-0", "hollow series-0", "ring ink")
        )
        assert (len(met), len(missed), [dot.get("cy") for dot in limit]) == (2, 1, [met[-1].get("cy")])


def test_with_no_gpus_stated_the_curve_is_of_the_whole_deployment(tmp_path):
    assert search(tmp_path, gpus=None).held.point.cost_per_million_tokens is None
    assert ("in all" in Page(tmp_path).text("frontier"), Page(tmp_path).part("cost")) == (True, None)


def test_compare_overlays_builds_under_their_labels_and_exports_them(tmp_path):
    search(tmp_path / "a", labels={"build": "fp8"})
    search(tmp_path / "b", Gpus(4, 3.6), labels={"=cmd": "a,b"})
    firedamp.compare(tmp_path / "a", tmp_path / "b", html=tmp_path / "c.html", csv=tmp_path / "c.csv")
    page = Page(tmp_path / "c.html")
    assert "[1] build=fp8 [2] =cmd=a,b" in page.text("frontier")
    assert len(page.marks("frontier", "dots ring ink")) == 2
    rows = list(csv.DictReader((tmp_path / "c.csv").read_text().splitlines()))
    at_the_limit = [(row["build"], row["gpu_tokens_per_s"]) for row in rows if row["load"] == "32"]
    assert at_the_limit == [("build=fp8", "404"), ("'=cmd=a,b", "202")]
    assert (tmp_path / "a/curve.csv").read_text().splitlines() == (tmp_path / "c.csv").read_text().splitlines()[:4]


def test_runs_have_no_curve_to_export(tmp_path):
    runs = [stored(tmp_path / name, [tiny.record()]) for name in "ab"]
    with pytest.raises(firedamp.InputError, match="none of these is one"):
        firedamp.compare(*runs, csv=tmp_path / "c.csv")
