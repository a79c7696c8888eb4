"""`firedamp init` writes files that load and run."""

from pathlib import Path

import pytest
from support.runs import cli, write_yaml

from firedamp.spec.scenario import load_scenario
from firedamp.spec.target import load_target


def written(folder="."):
    return load_target(Path(folder, "target.yaml")), load_scenario(f"{folder}/scenario.yaml")


@pytest.mark.parametrize("context_tokens", [32_768, 1024, None])
def test_its_files_run(serve, keys, context_tokens):
    mock = serve(context_tokens=context_tokens, keys=tuple(keys.values()))
    done = cli("init", mock.url, "--api-key-env=KEY_A", "--api-key-env=KEY_B")
    assert done.status == 0, done.text
    assert "firedamp run scenario.yaml --target target.yaml" in done.stdout
    assert not mock.requests
    target, scenario = written()
    assert (target.url, target.model, target.context_tokens) == (mock.url, "mock", context_tokens)
    assert (target.api_key_env, len(scenario.tenants)) == (list(keys), 2)
    assert ("of context" in repr(scenario.prompt_tokens)) == bool(context_tokens)
    text = Path("target.yaml").read_text() + Path("scenario.yaml").read_text() + done.text
    assert "# pool_tokens:" in text
    assert not any(key in text for key in keys.values())
    ran = cli("run", "scenario.yaml", "--target", "target.yaml", "--requests", "4")
    assert ran.status == 0, ran.text


def test_any_model_name_survives_and_the_example_of_nodes_loads(serve):
    name = "null: \"a\" #'b' \\ \N{COLLISION SYMBOL}\x1b[2J\nlive: true"
    done = cli("init", "--target", serve(models=(name,)).url, "--out=a/b", "--pool-tokens=8k")
    assert done.status == 0, done.text
    path = Path("a/b/target.yaml")
    head, _, example = path.read_text().partition("# nodes:")
    path.write_text(head + "nodes:" + example.replace("\n# ", "\n"))
    target, scenario = written("a/b")
    assert (target.model, target.live, target.pool_tokens, len(target.nodes)) == (name, False, 8192, 1)
    assert "of limit" in repr(scenario.prompt_tokens)


def test_a_key_that_the_server_quotes_in_its_models_name_is_not_written(serve, keys):
    done = cli("init", serve(models=(f"for-{keys['KEY_A']}",)).url, "--api-key-env=KEY_A")
    assert done.status == 0, done.text
    assert keys["KEY_A"] not in Path("target.yaml").read_text() + done.text


def test_it_keeps_what_a_target_file_stated(serve, tmp_path):
    stated = {"live": True, "headers": {"X-Team": "a"}, "body": {"top_p": 1e-7, "user": "7", "stop": None}}
    assert cli("init", write_yaml(tmp_path / "old.yaml", url=serve().url, **stated)).status == 0
    target, _ = written()
    assert {name: getattr(target, name) for name in stated} == stated


def test_with_no_target_it_writes_for_the_lab():
    done = cli("init", "--context-tokens=16k")
    assert "firedamp lab --port=8000 --context-tokens=16384" in done.stdout, done.text
    target, _ = written()
    assert (target.url, target.nodes, target.api_key_file) == ("http://127.0.0.1:8000", [], [])


@pytest.mark.parametrize("taken", ["target.yaml", "scenario.yaml"])
def test_it_never_overwrites(serve, taken):
    Path(taken).write_text("mine")
    done = cli("init", serve().url)
    assert (done.status, "already exists" in done.stderr) == (2, True)
    assert {path.name: path.read_text() for path in Path().glob("*.yaml")} == {taken: "mine"}
