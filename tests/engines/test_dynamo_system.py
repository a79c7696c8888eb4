"""Firedamp on Dynamo's real front end, over its mocker."""

import json
import urllib.error
import urllib.request

import pytest
from support.dynamo import DISAGGREGATED, MODEL, dynamo
from support.runs import Run, cli, run_api, write_yaml

from firedamp.spec.target import load_target

pytestmark = [pytest.mark.slow, pytest.mark.real]


@pytest.fixture(scope="module")
def aggregated(tmp_path_factory):
    with dynamo(tmp_path_factory.mktemp("dynamo"), context_tokens=4096, pool_tokens=32_768) as started:
        yield started


def test_init_finds_the_context_and_the_pool(aggregated, tmp_path):
    assert cli("init", aggregated.url, cwd=tmp_path).status == 0
    target = load_target(tmp_path / "target.yaml")
    assert (target.model, target.context_tokens, target.pool_tokens) == (MODEL, 4096, 32_768)


def test_random_tokens_neither_fail_nor_pass(aggregated, tmp_path):
    output = cli("check", aggregated.url, "--ray=off", "--yes", "--seed=1", "--out", tmp_path / "run")
    result = Run(tmp_path / "run")
    assert (output.status, result.findings) == (3, set()), output.text
    assert {row["outcome"] for row in result.rows} == {"unproven"}
    assert "can't repeat a code" in result.missing


def test_its_bare_500_beyond_the_context_is_no_failure(aggregated, tmp_path, scenario):
    too_long = scenario(requests=12, prompt_tokens=5000, stream_share=0.5)
    result = run_api(aggregated.url, tmp_path / "run", too_long, seed=1, yes=True, no_floor=True)
    assert {(row["status"], row["refusal"]) for row in result.workload} == {(200, "server"), (500, "server")}
    assert (result.verdict, result.findings) == ("inconclusive", set())
    assert "an error that names no length" in result.missing


def test_a_killed_prefill_worker_is_proved_and_comes_back(tmp_path):
    # The front end keeps trying a dead worker until its lease of 10 s has run out, even after its successor is up.
    plan = write_yaml(tmp_path / "plan.yaml", faults=[{"kind": "kill", "role": "prefill", "at": "2s", "for": "15s"}])
    with dynamo(tmp_path, DISAGGREGATED) as served:
        with pytest.raises(urllib.error.HTTPError, match="503") as health:
            urllib.request.urlopen(f"{served.nodes[0]['url']}/health", timeout=5)
        assert b"notready" in health.value.read()
        pids = {path: path.read_text() for path in tmp_path.glob("*.pid")}
        load = {"duration": 26, "rate": 4, "prompt_tokens": 500}
        result = run_api(served.target, tmp_path / "run", chaos=plan, seed=1, yes=True, no_floor=True, **load)
    (fault,) = result.summary["faults"]
    assert (result.verdict, result.findings, fault["took_effect"]) == ("inconclusive", set(), True), result.summary
    assert fault["recovery_s"] > 0
    assert [path.stem.split("-")[0] for path, pid in pids.items() if path.read_text() != pid] == ["prefill"]
    assert {(row["status"], row["refusal"]) for row in result.rows if row["refusal"]} == {(503, "server")}


def test_load_only_gives_a_capacity_and_a_curve(aggregated, tmp_path):
    flags = "--curve", "--load-only", "--concurrency=2", "--duration=5", "--precision=50%", "--between-tokens=5ms"
    flags += "--prompt-tokens=1000", "--gpus=1", "--ray=off", "--out", tmp_path / "out"
    output = cli("capacity", f"--target={aggregated.url}", *flags)
    print(output.printed)
    found = json.loads((tmp_path / "out/capacity.json").read_text())
    assert (output.status, found["load_only"]) == (0, True), output.text
    assert 2 <= found["met_rate"] < found["missed_rate"]
    points = [step["point"] for step in sorted(found["curve"], key=lambda step: step["rate"])]
    assert points[0]["user_tokens_per_s"] > points[-1]["user_tokens_per_s"]
    assert points[0]["gpu_tokens_per_s"] < points[-1]["gpu_tokens_per_s"]
