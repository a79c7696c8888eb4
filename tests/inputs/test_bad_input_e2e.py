"""Bad input gets exit status 2 and a message that names its cause, and changes nothing."""

import socket
from pathlib import Path

import pytest
from support.runs import cli, write_yaml


def assert_turned_down(*arguments, naming):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = files()
    output = cli(*arguments)
    assert "Traceback" not in output.text
    assert output.status == 2, output.text
    for words in naming:
        assert words in output.stderr
    assert files() == before
    return output


@pytest.mark.parametrize(
    ("arguments", "naming"),
    [
        (["absent.yaml"], ["absent.yaml"]),
        (["smoek"], ["smoek", "smoke"]),
        (["--concurency", "2"], ["--concurency", "--concurrency"]),
        (["--duration", "soon"], ["--duration", "soon"]),
        (["--requests", "0"], ["--requests"]),
        (["--rate", "2", "--concurrency", "2"], ["--rate", "--concurrency"]),
        (["--api-key-env", "UNSET_KEY_NAME"], ["UNSET_KEY_NAME"]),
        (["--floor-from", "absent"], ["absent"]),
    ],
)
def test_a_wrong_argument(serve, arguments, naming):
    mock = serve()
    assert_turned_down("run", "--target", mock.url, *arguments, naming=naming)
    assert not mock.requests


@pytest.mark.parametrize(
    ("content", "naming"),
    [
        (b"phases: [{name: a, requests: 1, concurency: 1}]", ["concurency", "concurrency"]),
        (b"phases: [{name: a, requests: many, concurrency: 1}]", ["requests", "many"]),
        (b"phases: [{name: a", []),
        (b"\xff\xfe\x00\x80", []),
    ],
)
def test_a_wrong_scenario(serve, content, naming):
    Path("mine.yaml").write_bytes(content)
    assert_turned_down("run", "mine.yaml", "--target", serve().url, naming=["mine.yaml", *naming])


def test_a_wrong_key_in_a_target_file(serve):
    target = write_yaml(Path("prod.yaml"), url=serve().url, context_token=4096)
    assert_turned_down("run", "--target", target, naming=["prod.yaml", "context_tokens"])


@pytest.mark.parametrize(
    ("target", "naming"), [("ftp://127.0.0.1", "not a URL"), ("http://127.0.0.1:port", "URL"), ("no.yaml", "no.yaml")]
)
def test_a_wrong_target(target, naming):
    assert_turned_down("run", "--target", target, naming=[naming])


def test_a_wrong_path_in_the_url(serve):
    assert_turned_down(
        "run", "--target", f"{serve().url}/wrong", naming=["/[hidden]/v1/models", "404", "Check the URL"]
    )


def test_an_unreachable_target():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and never listening
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert_turned_down("run", "--target", url, naming=[url, "refused"])


@pytest.mark.parametrize("open_models", [False, True])
def test_a_rejected_key(serve, keys, open_models):
    mock = serve(keys=["another"], open_models=open_models)
    output = assert_turned_down("run", "--target", mock.url, "--api-key-env", "KEY_A", naming=["rejected", "key"])
    assert keys["KEY_A"] not in output.text


def test_a_rejected_second_key(serve, keys):
    mock = serve(keys=[keys["KEY_A"]])
    flags = ["--api-key-env", "KEY_A", "--api-key-env", "KEY_B"]
    output = assert_turned_down("run", "--target", mock.url, *flags, naming=["rejected", "KEY_B"])
    assert keys["KEY_B"] not in output.text


def test_a_missing_key(serve):
    assert_turned_down("run", "--target", serve(keys=["a"], open_models=True).url, naming=["--api-key-env"])


def test_a_rejected_model(serve):
    mock = serve(models=["llama-8b", "qwen-7b"])
    assert_turned_down("run", "--target", mock.url, "--model", "lama-8b", naming=["'lama-8b'", "llama-8b"])


def test_an_out_that_holds_a_run(serve, run):
    folder, mock = run(serve()).folder, serve()
    assert_turned_down("run", "--target", mock.url, "--out", folder, naming=[folder.name, "already holds"])
    assert not mock.requests


def test_report_on_no_folder():
    assert_turned_down("report", "absent", naming=["absent"])


@pytest.mark.parametrize("pattern", ["run.json", "requests/*.parquet"])
def test_report_on_a_damaged_file(serve, run, pattern):
    folder = run(serve()).folder
    path = next(folder.glob(pattern))
    path.write_bytes(path.read_bytes()[:200])
    assert_turned_down("report", folder, naming=[path.name, "damaged"])


def test_report_on_a_misnamed_part(serve, run):
    result = run(serve())
    result.parts[0].rename(result.parts[0].with_stem("part-old"))
    assert_turned_down("report", result.folder, naming=["part-old.parquet"])
