"""A lab that doesn't come up is the tester's trouble, unless its flags are wrong."""

import sys

import pytest

from firedamp.cli.app import main
from firedamp.lab import supervisor
from firedamp.runner import targets


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command in this process. `script` stands in for Python in the processes that it starts."""

    def command(*words, script=None):
        if script:
            (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "python").chmod(0o700)
            monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
        monkeypatch.setattr(sys, "argv", ["firedamp", *words])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer sets its own
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, capsys.readouterr().err

    return command


@pytest.mark.parametrize(("script", "words"), [("exec sleep 60", "did not start within"), ("exit 1", "while starting")])
def test_nodes_that_are_slow_or_die(command, monkeypatch, script, words):
    monkeypatch.setattr(supervisor, "_START_WITHIN_S", 0.2 if "sleep" in script else 60)
    monkeypatch.setattr(supervisor, "_all_serving", lambda _: False)
    status, said = command("lab", "--port", "0", script=script)
    assert (status, words in said, "Traceback" in said) == (3, True, False), said


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo 'firedamp: the nodes were slow' >&2; exit 3", "the lab did not start: the nodes were slow"),
        ("kill -KILL $$", "signal 9"),
        ("exec sleep 5", "was not serving after"),
    ],
)
def test_a_runs_own_lab_that_is_slow_or_dies(command, monkeypatch, script, words):
    monkeypatch.setattr(targets, "_LAB_STARTS_WITHIN_S", 0.2 if "sleep" in script else 60, raising=False)
    status, said = command("plan", script=script)
    assert (status, words in said, "Traceback" in said) == (3, True, False), said


def test_a_wrong_defect_is_still_bad_usage(command):
    status, said = command("plan", "--target", "lab:stale-page")
    assert (status, "did you mean 'stale-pages'" in said) == (2, True)


def test_sizes_are_read_as_in_a_file(command, monkeypatch):
    seen = []
    monkeypatch.setattr(supervisor, "run", lambda settings, **_: seen.append(settings))
    assert command("lab", "--context-tokens", "64k", "--pool-tokens", "40,960", "--max-queued", "1k")[0] == 0
    assert (seen[0].context_tokens, seen[0].pool_tokens, seen[0].max_queued) == (65_536, [40_960], 1000)
    assert command("lab", "--context-tokens", "0")[0] == command("lab", "--context-tokens", "1,5")[0] == 2
