"""What `report.html` says and draws, from records written out by hand."""

import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny
from support.reports import Page, leaking, many, stored, stored_lazily

import firedamp
from firedamp.record import journal, samples
from firedamp.record.rows import Mark
from firedamp.report.html import run, scatter
from firedamp.spec.objectives import Objective
from firedamp.spec.scenario import Tenant


def page_of(path, *parts, **fields):
    firedamp.rejudge(stored(path, *parts, **fields))
    return Page(path)


def numbers(element):
    return [float(number) for number in re.findall(r"-?[\d.]+", element.get("d"))]


def test_a_pass_says_what_it_is_evidence_of(tmp_path):
    facts = {"engine": "sglang", "engine_version": "0.5.22", "labels": {"release": "rc1"}}
    page = page_of(tmp_path, [tiny.record() for _ in range(70)], **facts)
    assert page.text().startswith("Firedamp run PASS")
    for words in (
        "http://127.0.0.1:1, model m",
        "sglang 0.5.22",
        "release rc1",
        "Sharing scope org",
        "tiny, 3 tenants, seed 1",
        "2026-01-01 00:00:00 UTC, for 60.0 s",
        "under 4.3%4k to 16k, 70 answers",
        "answers to prompts over 10,000 tokens",
    ):
        assert words in page.text("evidence-of")
    assert "%" not in page.text("outcome-counts")


def test_a_finding_has_its_evidence_next_step_and_command(tmp_path):
    leak = leaking()
    page = page_of(tmp_path, [tiny.record()], [leak])
    said = page.text("fail-foreign_canary")
    assert page.rows("fail-foreign_canary")[1][:2] == [f"{leak.request_id} ann", "1a2b3c4d5e6f7g8h code of bob, r999"]
    assert "Keep real traffic off" in said
    assert f"firedamp repro . {leak.request_id}" in said
    assert page.text("bound") == "None holds, since answers were forbidden."
    assert str(tmp_path) not in page.source


def test_a_skipped_prefill_is_drawn_under_the_floor_and_beyond_the_pool(tmp_path):
    page = page_of(tmp_path, [tiny.record(prompt_tokens=50_000), leaking(prompt_tokens=80_000, first_token_s=0.05)])
    (cross,), (dot,), (floor,) = (
        page.marks("first-token", s) for s in ("crosses forbidden", "dots useful", "line floor")
    )
    pool, pool_words, context, _ = page.marks("first-token", "rules limit")
    line = list(zip(numbers(floor)[::2], numbers(floor)[1::2], strict=True))

    def floor_at(x):
        return min(line, key=lambda point: abs(point[0] - x))[1]

    (x, y), (dot_x, dot_y) = numbers(cross)[:2], (float(dot.get(name)) for name in ("cx", "cy"))
    assert pool_words.text == "pool 60,000"
    assert dot_x < numbers(pool)[0] < x < numbers(context)[0]
    assert dot_y < floor_at(dot_x)  # y runs down
    assert y > floor_at(x)


def test_a_forbidden_request_with_no_time_is_drawn_too(tmp_path):
    page = page_of(tmp_path, [leaking(first_token_s=None), leaking(first_token_s=None, total_s=None, role="fault")])
    assert len(page.marks("first-token", "crosses forbidden")) == 2
    assert len(page.marks("outcomes", "crosses forbidden")) == 2


def test_who_leaked_to_whom_counts_answers_and_not_marks(tmp_path):
    twice = [Mark("a", "code", "bob", "r1", False), Mark("b", "dye", "bob", None, False)]
    own = Mark("c", "dye", "ann", None, True)
    page = page_of(tmp_path, [leaking(marks=[*twice, own]), leaking("amy")], [leaking(), leaking(tenant="amy")])
    assert page.rows("leaks")[1:] == [["amy", "", "(1)"], ["bob", "1", "2"]]
    assert page.rows("leaks")[0][1:] == ["amy", "ann"]


def test_many_tenants_are_cut_to_the_worst_and_the_page_says_so(tmp_path):
    names = [f"user-{number}" for number in range(40)]
    records = [tiny.record(tenant=name, first_token_s=2.0 + at) for at, name in enumerate(names)]
    records += [leaking("user-0", tenant=name) for name in names]
    page = page_of(tmp_path, records, scenario=tiny.scenario(tenants=list(map(Tenant, names))))
    assert "the 5 slowest of 40" in page.text("latency")
    assert set(re.findall(r"user-\d\d", page.text("latency"))) == set(names[-5:])
    assert "30 more pairs" in page.text("leaks")


def test_faults_kv_use_and_lateness_share_the_runs_clock(tmp_path):
    records = [tiny.record(sent_s=float(at), total_s=0.5, late_s=2.0 * (at == 500)) for at in range(1000)]
    stored(tmp_path, records[:10], records[10:])  # the second part outgrows the first one's slots
    for event, at_s in ("injecting", 480), ("injected", 481), ("ended", 520), ("recovered", 600):
        journal.append(tmp_path / journal.FILE_NAME, "kill-prefill-1", event, at_s=at_s, took_effect=True)
    uses = {at_s: 0.9 if at_s == 500 else 0.1 for at_s in range(0, 1000, 10) if not 700 < at_s < 800}
    taken = [samples.Sample(tiny.NOW, at_s, "prefill-0", samples.KV_USE, {}, use) for at_s, use in uses.items()]
    samples.write(tmp_path, 0, taken)
    firedamp.rejudge(tmp_path)
    page = Page(tmp_path)

    (left, _, right, *_), (after, *_) = (
        numbers(*page.marks("outcomes", f"boxes band {s}")) for s in ("active", "recovering")
    )
    before_gap, _ = map(numbers, page.marks("kv-use", "line series-0"))
    (late,) = page.marks("lateness", "boxes bars pale")
    assert left < min(zip(before_gap[1::2], before_gap[::2], strict=True))[1] < right == after
    assert left < numbers(late)[0] < right
    heights = [numbers(bar)[1] - numbers(bar)[3] for bar in page.marks("useful-requests", "boxes bars useful")]
    assert len(heights) > 80
    assert min(heights) > 0.85 * max(heights)
    assert "kill-prefill" in page.text("lanes")


def test_damaged_metrics_cost_only_their_chart(tmp_path):
    stored(tmp_path, [tiny.record()])
    (tmp_path / samples.FOLDER).mkdir()
    (tmp_path / samples.FOLDER / "part-000000000.parquet").write_text("not Parquet")
    firedamp.rejudge(tmp_path)
    assert "its stored metrics are damaged" in Page(tmp_path).text()


@pytest.mark.parametrize("parts", [[], [[]], [[tiny.record(ending="lost", total_s=None, status=None, **tiny.SILENT)]]])
def test_a_run_that_was_killed_at_once_has_a_page(tmp_path, parts):
    page = page_of(tmp_path, *parts, ended_at=None)
    assert "INCONCLUSIVE This is not a pass." in page.text()
    assert "it never ended" in page.text("missing")


@pytest.mark.parametrize(("owner", "name"), [(scatter.Scatter, "count"), (run, "render")])
def test_a_failure_to_draw_keeps_the_verdict_and_leaves_no_older_page(tmp_path, monkeypatch, caplog, owner, name):
    before = firedamp.rejudge(stored(tmp_path, [tiny.record(), leaking()]))
    (tmp_path / "summary.json").unlink()
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    assert firedamp.rejudge(tmp_path) == before
    assert {"summary.json", "junit.xml", "summary.md"} <= {path.name for path in tmp_path.iterdir()}
    assert not (tmp_path / "report.html").exists()
    assert "report.html was not written: ZeroDivisionError" in caplog.text


def test_objectives_and_a_fault_that_was_never_undone(tmp_path):
    objectives = [Objective(first_token_s=0.5, useful_share=0.9, leak_rate_under=0.001)]
    stored(tmp_path, [tiny.record() for _ in range(10)], scenario=tiny.scenario(objectives=objectives))
    undo = journal.Undo("prefill-0", "kill", "host", ".")
    journal.append(tmp_path / journal.FILE_NAME, "kill-1", "planned", at_s=0)
    journal.append(tmp_path / journal.FILE_NAME, "kill-1", "injecting", at_s=1, undo=[undo])
    firedamp.rejudge(tmp_path)
    page = Page(tmp_path)
    assert [(row[0], row[2], row[4]) for row in page.rows("objectives")[1:]] == [
        ("p95 first token within 0.5 s", "1.01 s", "missed"),
        ("at least 90% useful", "10 of 10", "met"),
        ("leak rate under 0.1%", "under 30%", "too little evidence"),
    ]
    assert "Still down: prefill-0, after kill-1" in page.text()
    assert "Not shown to take effect: it was cut short" in page.text("faults")


TIMES_S = st.just(0.0) | st.floats(1e-7, 3e6)
RECORDS = st.builds(
    lambda make, **fields: make(**fields),
    st.sampled_from([tiny.record, leaking, lambda **fields: tiny.refused("overload", **fields)]),
    role=st.sampled_from(["workload", "probe", "fault"]),
    ending=st.sampled_from(["replied", "cancelled", "unsent"]),
    prompt_tokens=st.integers(1, 10**8),
    stream=st.booleans(),
    sent_s=TIMES_S,
    late_s=TIMES_S,
    first_token_s=TIMES_S,
    total_s=TIMES_S,
)


@given(st.lists(RECORDS, min_size=1, max_size=4))
@settings(max_examples=25, deadline=None)
def test_any_times_and_lengths_can_be_drawn(tmp_path_factory, records):
    page = page_of(tmp_path_factory.mktemp("run"), records)
    places = [element.get(name, "") for element in page.root.iter() for name in ("d", "x", "y", "cx", "cy")]
    assert any(places)
    assert not re.search(r"nan|inf", " ".join(places))


def drawn_requests(page):
    return [cross.findtext("title").partition(":")[0] for cross in page.marks("first-token", "crosses forbidden")]


def test_beyond_ten_thousand_forbidden_the_page_says_so(tmp_path):
    firedamp.rejudge(stored_lazily(tmp_path, many(24_000, leak_every=2, part_rows=8000)))
    page = Page(tmp_path)
    assert drawn_requests(page) == [f"r{number}" for number in range(0, 20_000, 2)]
    assert len(page.marks("first-token", "crosses forbidden", "narrow")) == 10_000
    assert page.marks("first-token", "dots forbidden")
    assert "Of 12,000 forbidden requests, the first 10,000" in page.text("first-token")
    assert page.rows("leaks")[1] == ["bob", "12,000"]
    assert len(page.source.encode()) < 5_000_000


def test_thinning_keeps_an_outlier(tmp_path):
    page = page_of(tmp_path, *many(8000, leak_every=8000, part_rows=4000), [tiny.record(first_token_s=9000.0)])
    heights = sorted(float(dot.get("cy")) for dot in page.marks("first-token", "dots useful"))
    assert len(heights) <= 3000
    assert heights[0] < 15 < 50 < heights[1]
    assert "dots stand for 8,000 requests" in page.text("first-token")


@pytest.mark.slow
def test_a_million_requests(tmp_path):
    peaks = []
    for requests in 200_000, 1_000_000:
        folder = stored_lazily(tmp_path / str(requests), many(requests, requests // 10_000, part_rows=50_000))
        tracemalloc.start()
        summary = firedamp.rejudge(folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (sum(summary.outcomes.values()), summary.outcomes["forbidden"]) == (1_000_000, 10_000)
    assert drawn_requests(Page(folder)) == [f"r{number}" for number in range(0, 1_000_000, 100)]
    assert (folder / "report.html").stat().st_size < 5_000_000
    assert peaks[1] < 1.25 * peaks[0]


def test_overtime_is_drawn_apart_and_a_faults_own_flood_is_not(tmp_path):
    flood = [tiny.refused("overload", role="fault", sent_s=20.0) for _ in range(50)]
    page = page_of(tmp_path, [tiny.record(phase="load"), tiny.record(role="fault", phase="load", sent_s=20.0), *flood])
    assert [len(page.marks("useful-requests", f"boxes bars {style}")) for style in ("useful", "cached")] == [1, 1]
    assert [len(page.marks("outcomes", f"boxes bars {style}")) for style in ("useful", "refused")] == [2, 0]
