"""Consent, live targets, the token budget, secrets and privacy."""

import json
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from support.mock import DONE, delta, document, raw, refusal, says, stream, workload
from support.runs import Run, cli, on_terminal, write_yaml

import firedamp
from firedamp.commands.plan import describe
from firedamp.record.folder import RunFolder
from firedamp.runner import consent
from firedamp.spec.target import Price


@pytest.fixture
def node():
    """A process of the test's own, for a plan to kill."""
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]) as process:
        Path("node.pid").write_text(str(process.pid))
        yield process
        process.kill()


@pytest.fixture
def hazardous(serve, node):
    """A mock, and the arguments of a run on it that kills the node."""
    mock = serve()
    process = {"pid_file": "node.pid", "start": [sys.executable, "-c", ""]}
    nodes = [{"name": "victim", "role": "prefill", "process": process}, {"name": "spare", "role": "prefill"}]
    target = write_yaml(Path("target.yaml"), url=mock.url, nodes=nodes, recover_within="0.5s")
    plan = write_yaml(Path("plan.yaml"), faults=[{"kind": "kill", "role": "prefill", "at": "10%", "for": "10%"}])
    load = ["--duration", "1s", "--rate", 10, "--no-floor", "--out", "out"]
    return mock, ["run", "--target", target, "--chaos", plan, *load]


def test_with_no_terminal_there_is_no_consent(hazardous, node):
    mock, arguments = hazardous
    output = cli(*arguments)
    assert output.status == 2
    for words in "--yes", "kill victim", "10 requests", "tokens", "deployments that you operate":
        assert words in output.stderr
    assert (mock.requests, node.poll(), Path("out").exists()) == ([], None, False)


@pytest.mark.parametrize("typed", ["n\n", "\n"])
def test_consent_withheld_at_a_terminal(hazardous, node, typed):
    mock, arguments = hazardous
    output = on_terminal(*arguments, typed=typed)
    assert "Go ahead?" in output.text
    assert (output.status, mock.requests, node.poll()) == (2, [], None)


@pytest.mark.parametrize("by", ["typing", "flag"])
def test_consent_given(hazardous, node, by):
    mock, arguments = hazardous
    output = on_terminal(*arguments, typed="y\n") if by == "typing" else cli(*arguments, "--yes")
    assert ("Go ahead?" in output.text) == (by == "typing")
    assert mock.workload
    assert node.poll() == -9


def test_only_loopback_needs_no_consent(serve, run):
    manifest = RunFolder(run(serve()).folder).read_manifest()

    def aimed_at(host):  # only ever described: nothing is sent there
        return replace(manifest, target=replace(manifest.target, url=f"http://{host}", price=Price(1000, 1000)))

    for host in "127.0.0.1:8000", "localhost", "[::1]:8000":
        assert not consent.must_ask(aimed_at(host), own_lab=False)
    for host in "192.0.2.1", "[2001:db8::1]", "llm.example", "localhost.example", "127.0.0.1.example":
        assert consent.must_ask(aimed_at(host), own_lab=False)
    shown = "\n".join(describe(aimed_at("llm.example")))
    for words in "llm.example", "4 requests", "1,024 output tokens", "costing about 5.02", "No token budget":
        assert words in shown


def test_a_live_target_gets_no_fault_whatever_yes_says(hazardous, node):
    mock, arguments = hazardous
    output = cli(*arguments, "--live", "--yes")
    assert (output.status, mock.requests, node.poll()) == (2, [], None)
    assert "live" in output.stderr


def test_a_live_target_gets_only_the_hazards_that_its_file_allows(serve, run):
    mock = serve(context_tokens=2000)
    with pytest.raises(firedamp.InputError, match="edge-search"):
        run(mock, live=True, yes=True, prompt_tokens=3000)
    assert not mock.requests
    target = write_yaml(Path("target.yaml"), url=mock.url, live=True, allow=["edge-search"])
    assert run(target, prompt_tokens=3000).outcomes == {"refused"}


@pytest.mark.parametrize(
    ("budget", "mock_options"),
    [
        (100, {}),
        (1500, {}),
        (30_000, {}),
        (30_000, {"usage": False}),
        (30_000, {"tokenizer": len}),
        (1500, {"tokenizer": len}),
    ],
    ids=["under one request", "in the probes", "in the load", "no usage", "costly tokens", "costly tokens in probes"],
)
def test_the_token_budget_is_never_exceeded(serve, run, budget, mock_options):
    mock = serve(**mock_options)
    result = run(mock, max_total_tokens=budget, workers=3, concurrency=12, requests=200, prompt_tokens=1000)
    assert sum(request.prompt_tokens + request.output_tokens for request in mock.requests) <= budget
    assert bool(mock.workload) == (budget == 30_000)
    assert (result.verdict, result.summary["complete"]) == ("inconclusive", False)
    assert "--max-total-tokens" in result.missing


def test_no_key_is_stored_or_shown(serve, keys):
    echoes = [
        lambda key: refusal(401, f"Invalid API key: {key}"),
        lambda key: document(json.dumps({"error": key}).replace("/", "\\/").encode(), 500),
        lambda key: says(f"Your key is {key}", id=key, model=key),
        lambda key: stream(delta(key[:9]), delta(key[9:]), delta(reasoning=key), delta(finish=key), DONE),
        lambda key: raw(f"Bearer {key}\r\n\r\n".encode()),
    ]
    info = {"max_total_num_tokens": 99_000, "version": "0.5.22", "api_key": keys["KEY_A"], "admin_api_key": "sk-admin"}
    mock = serve(
        workload(lambda r: echoes[int(r.id[1:]) // 2 % len(echoes)](r.key)),
        keys=list(keys.values()),
        pages={"/server_info": document(info)},
    )
    flags = ["--api-key-env", "KEY_A", "--api-key-env", "KEY_B", "--keep-answers", "all", "--no-floor"]
    output = cli("run", "--target", mock.url, *flags, "--requests", 20, "--seed", 1, "--out", "out")
    result = Run("out")
    assert {request.key for request in mock.workload} == set(keys.values())
    assert result.manifest["target"]["pool_tokens"] == 99_000
    for secret in *keys.values(), keys["KEY_B"][-11:], "sk-admin":
        assert secret not in output.text + result.everything()


def test_a_key_echoed_in_discovery_is_not_stored(serve, run, keys):
    mock = serve(pages={"/version": document({"version": f"1.0 for {keys['KEY_A']}"})})
    assert keys["KEY_A"] not in run(mock, api_key_env="KEY_A").everything()


def test_a_key_given_in_the_wrong_place_is_not_shown(serve, keys):
    key, url = keys["KEY_A"], serve().url
    for flags in ["--target", url, "--api-key-env", key], ["--target", url.replace("//", f"//me:{key}@")]:
        output = cli("run", *flags)
        assert output.status == 2
        assert key not in output.text


def test_the_folder_is_private_under_any_umask(serve):
    assert cli("run", "--target", serve().url, "--requests", 4, "--no-floor", "--out", "out", umask=0).status == 0
    for path in Path("out"), *Path("out").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ({}, ["r0"]),
        ({"keep_answers": "all"}, ["r0", "r2", "r4", "r6"]),
        ({"keep_answers": "none"}, []),
        ({"live": True}, []),
    ],
)
def test_which_answers_are_kept(serve, run, flags, kept):
    mock = serve(workload(lambda r: says(f"{r.answer} private words {mock.requests[0].code * (r.id == 'r0')}")))
    result = run(mock, **flags)
    assert [row["request_id"] for row in result.workload if row["answer"]] == kept
    assert ("private words" in result.everything()) == bool(kept)
    assert result.finding("foreign_canary")["requests"] == ["r0"]


def test_a_key_in_a_nodes_command_is_not_stored(serve, run, keys):
    nodes = [
        {"name": "a", "role": "engine", "process": {"pid_file": "a", "start": ["serve", f"--key={keys['KEY_A']}"]}}
    ]
    target = write_yaml(Path("target.yaml"), url=serve().url, api_key_env="KEY_A", nodes=nodes)
    assert keys["KEY_A"] not in run(target).everything()
