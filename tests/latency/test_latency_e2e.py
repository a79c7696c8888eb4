"""Stalls, kept connections, the curve's steps and many tenants, against servers."""

import contextlib
import itertools

import pytest
from support.mock import RESET, raw
from support.reports import Page
from support.runs import Run, run_api, write_yaml
from support.scribe import Scribe

import firedamp


def test_a_stall_in_one_stream_of_ten_misses_the_longest_gap_and_not_the_mean(tmp_path):
    objectives = [{"between_tokens": "50ms", "met_by": "85%"}, {"longest_gap": "1s", "met_by": "99%"}]
    phases = [{"name": "load", "requests": 120, "concurrency": 12}]
    scenario = write_yaml(tmp_path / "s.yaml", objectives=objectives, phases=phases, output_tokens=128)
    with contextlib.closing(Scribe("stall")) as server:
        run = run_api(server.url, tmp_path / "run", scenario, no_floor=True)
    assert (run.verdict, [each["met"] for each in run.summary["objectives"]]) == ("fail", [True, False])
    assert "p99 of the longest gap was 2" in Page(run.folder).text("findings")


def test_the_workload_keeps_its_connections_unless_told_not_to_and_probes_never_do(serve, tmp_path):
    for name, flags in {"kept": {}, "new": {"new_connections": True}}.items():
        mock = serve()
        run_api(mock.url, tmp_path / name, requests=8, no_floor=True, **flags)
        closing = {(request.is_workload, request.headers.get("connection")) for request in mock.requests}
        assert closing == {(False, "close"), (True, "close" if flags else None)}


def test_a_request_that_is_lost_to_a_stale_connection_is_sent_again_and_not_held_against_the_target(serve, tmp_path):
    numbers = itertools.count(1)  # the ninth is the first to reuse a connection
    mock = serve(lambda request: raw(RESET) if request.is_workload and next(numbers) == 9 else None)
    run = run_api(mock.url, tmp_path / "run", requests=20, concurrency=1, no_floor=True)
    assert (run.outcomes, run.summary["accuracy"]["resent"], len(mock.workload)) == ({"useful"}, 1, 21)


def test_a_server_that_drops_requests_at_once_is_not_excused_as_stale(serve, tmp_path):
    numbers = itertools.count(1)
    mock = serve(lambda request: raw(RESET) if request.is_workload and next(numbers) % 3 == 0 else None)
    run = run_api(mock.url, tmp_path / "run", requests=60, concurrency=1, no_floor=True)
    assert (("error_rate", "fail") in run.findings, run.summary["accuracy"]["resent"]) == (True, 1)


def test_a_curves_users_go_on_from_the_warm_up_without_a_break(serve, tmp_path):
    """The first takes three times as long as the warm-up. The other must not wait for it."""
    numbers = itertools.count()

    def script(request):
        reply = mock.honest(request)
        reply.parts.insert(0, 1.5 if request.is_workload and next(numbers) == 0 else 0.02)
        return reply

    mock, flags = serve(script), {"concurrency": 2, "max_concurrency": 2, "duration": 2, "warm_up": 0.5}
    firedamp.capacity(target=mock.url, curve=True, ray="off", no_floor=True, out=tmp_path / "out", **flags)
    first, *others = sorted(Run(tmp_path / "out/step-01").workload, key=lambda row: row["sent_s"])
    assert min(row["sent_s"] for row in others if row["phase"] == "measured") < first["sent_s"] + first["total_s"]
    assert max(row["neighbours"] for row in others) == 1


def test_a_curves_users_stay_on_until_its_last_measured_answer_has_ended(serve, tmp_path):
    slow = []

    def script(request):
        reply, is_measured = mock.honest(request), request.is_workload and int(request.id[1:]) // 2 % 2
        slow.extend([request] if is_measured and not slow else [])
        reply.parts.insert(0, 3.5 if slow and request is slow[0] else 0.02)
        return reply

    mock, flags = serve(script), {"concurrency": 2, "max_concurrency": 2, "duration": 2, "warm_up": 0.2}
    found, folder = firedamp.capacity(
        target=mock.url, curve=True, ray="off", no_floor=True, out=tmp_path / "out", **flags
    )
    run = Run(folder / "step-01")
    assert max(row["sent_s"] for row in run.rows if row["phase"] == "overtime") > run.row(slow[0].id)["sent_s"] + 2.3
    measured = sum(row["phase"] == "measured" for row in run.rows)
    assert measured <= found.curve[0].latency.answers <= measured + 2  # each user's last of the warm-up may count
    assert len({request.id for request in mock.requests}) == len(mock.requests)


def many_tenants(path, **last):
    tenants = [*({"name": f"t{at}", "api_key_env": "GOOD"} for at in range(39)), {"name": "last", **last}]
    return write_yaml(path / "s.yaml", tenants=tenants, phases=[{"name": "load", "requests": 80, "concurrency": 4}])


@pytest.mark.parametrize(("key", "probes"), [("OWN", [4, 4]), ("GOOD", [4])], ids=["own key", "like the first"])
def test_tenants_beyond_the_first_are_priced_as_exactly_for_a_few_tokens_each(
    key, probes, serve, tmp_path, monkeypatch
):
    monkeypatch.setenv("GOOD", "good")
    monkeypatch.setenv("OWN", "own-key")
    run = run_api(
        serve().url, tmp_path / "run", many_tenants(tmp_path, api_key_env=key), no_floor=True, sharing="everyone"
    )
    assert [row["output_tokens"] for row in run.rows if (row["role"], row["tenant"]) == ("probe", "last")] == probes
    assert (run.verdict, run.findings, run.summary["accuracy"]["prompt_tokens_estimated"]) == ("pass", set(), False)
    assert run.summary["accuracy"]["worst_prompt_error"] < 0.005


def test_the_key_of_the_last_of_many_tenants_is_still_tried_first(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOD", "good")
    monkeypatch.setenv("BAD", "wrong")
    with pytest.raises(firedamp.InputError, match="rejected the key of last"):
        run_api(serve(keys=("good",)).url, tmp_path / "run", many_tenants(tmp_path, api_key_env="BAD"))
