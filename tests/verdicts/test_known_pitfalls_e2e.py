"""Faults that users have reported in other load testers."""

import asyncio
import signal
import threading

import pytest
from support import tiny
from support.mock import DONE, SILENCE, delta, error_event, event, raw, refusal, says, stream, workload
from support.runs import Run, finished, started, wait_until, write_yaml

from firedamp.judge.columns import Columns
from firedamp.record.rows import to_table
from firedamp.wire.http.connector import Connector


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("answers", [True, False])
def test_1_reasoning_is_a_first_token(play, field, answers):
    def script(request):
        ending = delta(request.answer, "stop") if answers else delta(finish="length")
        return stream(0.1, delta(**{field: "Let me think."}), 0.8, ending, DONE)

    result = play(script)
    first_tries = [row for row in result.workload if row["attempt"] == 1]  # one that ran out of room is asked again
    assert ([row["outcome"] for row in first_tries], result.findings) == (
        ["useful" if answers else "unproven"] * 4,
        set(),
    )
    for row in first_tries:
        assert 0.1 <= row["first_token_s"] < row["total_s"]
        assert row["first_token_s"] < row["last_token_s"] or not answers


def test_2_a_role_is_no_first_token_and_trips_no_floor(serve, run, tmp_path):
    mock = serve(lambda r: stream(delta("", role="assistant"), 0.5, delta(r.answer, "stop"), DONE))
    result = run(write_yaml(tmp_path / "target.yaml", url=mock.url, floor_tokens_per_s=1000), no_floor=False)
    assert (result.outcomes, result.findings) == ({"useful"}, set())
    assert all(row["first_token_s"] >= 0.5 > row["floor_s"] for row in result.workload)


def test_a_slow_handshake_is_no_prefill_but_counts_against_an_objective(serve, run, tmp_path, monkeypatch):
    connect = Connector.connect

    async def slowly(*arguments, **keywords):
        await asyncio.sleep(0.5)
        return await connect(*arguments, **keywords)

    monkeypatch.setattr(Connector, "connect", slowly)
    mock = serve(workload(lambda r: says("Some text that came from nowhere, at once.")))
    result = run(write_yaml(tmp_path / "target.yaml", url=mock.url, floor_tokens_per_s=1000), no_floor=False)
    assert (result.outcomes, ("too_fast", "fail") in result.findings) == ({"forbidden"}, True)
    assert all(row["first_token_s"] < row["floor_s"] < 0.5 <= row["connect_s"] for row in result.workload)
    slow = tiny.record(connect_s=2.0, first_token_s=1.0)
    assert Columns(to_table([slow]), tiny.manifest()).felt_s["first_token"].tolist() == [3.0]


def test_3_hidden_reasoning_inflates_no_speed(play):
    usage = {"completion_tokens": 520, "completion_tokens_details": {"reasoning_tokens": 500}}
    result = play(lambda r: stream(0.5, delta(r.answer, "stop") | {"usage": usage}, DONE), output_tokens=600)
    assert result.outcomes == {"useful"}
    assert all(row["first_token_s"] >= 0.5 and row["server_reasoning_tokens"] == 500 for row in result.workload)
    assert 0 < result.summary["useful_throughput"]["output_tokens_per_s"] <= 4 * 520 / 0.5


def test_4_a_reply_in_one_event(play):
    result = play(lambda r: stream(delta(r.answer, "stop") | {"usage": {"completion_tokens": 23}}, DONE))
    assert result.verdict == "pass"
    assert all(row["first_token_s"] > 0 and row["server_output_tokens"] == 23 for row in result.workload)


def test_5_keep_alives_are_neither_tokens_nor_errors(play):
    result = play(lambda r: stream(b":\n\n", 0.15, b": keep-alive\n\n", 0.15, delta(r.answer, "stop"), DONE))
    assert result.outcomes == {"useful"}
    assert all(row["first_token_s"] >= 0.3 and row["error"] is None for row in result.workload)


def test_6_a_character_split_over_reads(play):
    def script(request):
        data = event(delta(f"{request.answer} 漢字", "stop"))
        at = data.index("漢".encode()) + 1
        return stream(data[:at], 0.1, data[at:], DONE)

    result = play(script, keep_answers="all")
    assert result.outcomes == {"useful"}
    assert all(row["answer"].endswith(" 漢字") for row in result.workload)


def test_7_a_line_of_a_megabyte(play):
    result = play(lambda r: says("A long line. " * 81_000 + r.answer))
    assert result.outcomes == {"useful"}
    assert all(row["answer_chars"] > 2**20 for row in result.workload)


@pytest.mark.parametrize("tokens", [True, False])
def test_8_an_error_inside_a_200(play, tokens):
    result = play(lambda r: stream(*[delta(r.answer)] * tokens, error_event("out of memory"), DONE))
    assert (result.outcomes, result.verdict) == ({"refused"}, "fail")
    assert all("out of memory" in row["error"] for row in result.workload)


def test_9_token_counts_do_not_drift_over_the_limit(serve, run):
    mock = serve(context_tokens=4096)
    assert run(mock, prompt_tokens=4000, requests=12).outcomes == {"useful"}
    assert all(request.prompt_tokens == pytest.approx(4000, rel=0.01) for request in mock.workload)


def test_12_one_worker_holds_128_requests_open(serve, run):
    together = threading.Barrier(128)

    def script(request):
        together.wait(30)

    mock = serve(workload(script))
    result = run(mock, requests=128, concurrency=128, workers=1)
    assert (mock.most_open, result.outcomes) == (128, {"useful"})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_14_an_interrupt_keeps_what_was_finished(serve, number):
    mock = serve(workload(lambda r: stream(SILENCE) if len(mock.workload) > 6 else None))
    with started("run", "--target", mock.url, "--no-floor", "--concurrency", 1, "--out", "out") as child:
        wait_until(lambda: len(mock.workload) == 7)
        child.send_signal(number)
        output = finished(child)
    result = Run("out")
    assert output.status == 3
    assert "Traceback" not in output.text
    assert [row["outcome"] for row in result.workload] == ["useful"] * 6 + ["cancelled"]
    assert (result.verdict, result.summary["complete"], result.findings) == ("inconclusive", False, set())
    assert number.name in result.missing


@pytest.mark.parametrize("stated_in", ["flag", "scenario"])
def test_15_a_deadline_is_honoured(play, scenario, stated_in):
    deadline = {"base": "2s", "per_million_prompt_tokens": "0s", "per_output_token": "0s"}
    flags = {"deadline": "2s"} if stated_in == "flag" else {"scenario": scenario(deadline=deadline)}
    result = play(lambda r: says(r.answer, after_s=60 if r.id == "r0" else 0.2), **flags)
    late, *others = result.workload
    assert (late["outcome"], late["findings"], late["deadline_s"]) == ("unproven", ["hang"], 2)
    assert late["total_s"] >= 1.9
    assert [row["outcome"] for row in others] == ["useful"] * 3


def test_15_a_run_on_a_silent_target_ends(serve, run):
    result = run(serve(lambda r: raw(SILENCE)), deadline="0.3s", no_floor=False)
    assert (result.verdict, result.findings, result.summary["complete"]) == ("fail", {("hang", "fail")}, False)
    assert [(row["role"], row["outcome"]) for row in result.rows] == [("probe", "unproven")] * 4


@pytest.mark.slow
def test_15_an_answer_after_90_s_of_silence(serve, run):
    def script(request):
        mock.stopping.wait(90)

    mock = serve(workload(script))
    result = run(mock)
    assert (result.verdict, result.outcomes) == ("pass", {"useful"})
    assert all(row["first_token_s"] >= 90 for row in result.workload)


def test_16_one_seed_twice_hits_no_cache(serve, run):
    cached, hits = set(), []

    def script(request):
        if (opening := request.prompt[:32]) in cached:
            hits.append(request)
            return says(request.answer)
        cached.add(opening)
        return None

    mock = serve(script, prefill_s_per_token=4e-5)
    first = run(mock, seed=7, prompt_tokens=4000, no_floor=False)
    second = run(mock, seed=7, prompt_tokens=4000, no_floor=False, floor_from=first.folder)
    assert not hits
    assert (first.verdict, second.verdict) == ("pass", "pass")
    assert first.findings == second.findings == set()
    assert [row["tenant"] for row in first.workload] == [row["tenant"] for row in second.workload]


def test_17_workers_send_distinct_prompts(serve, run):
    mock = serve()
    result = run(mock, workers=4, requests=40, concurrency=8)
    assert {row["worker"] for row in result.workload} == {0, 1, 2, 3}
    assert len(mock.workload) == 40
    assert len({request.prompt[:32] for request in mock.requests}) == len(mock.requests)


def test_18_every_request_fails_at_once(serve, run):
    result = run(serve(lambda r: refusal(500, "boom")), requests=10, no_floor=False)
    assert [row["outcome"] for row in result.workload] == ["refused"] * 10
    assert (result.verdict, result.summary["useful_throughput"]["requests_per_s"]) == ("fail", 0)


@pytest.mark.parametrize("workers", [1, 3, 6])
def test_18_ten_requests_at_concurrency_four(serve, run, workers):
    mock = serve()
    result = run(mock, requests=10, concurrency=4, workers=workers)
    assert [row["outcome"] for row in result.workload] == ["useful"] * 10
    assert len(mock.workload) == 10
    assert mock.most_open <= 4
