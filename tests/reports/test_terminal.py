"""A result on the terminal leads with its verdict and why, and fits 100 columns but for what may be copied."""

import shutil
from pathlib import Path

import msgspec
import pytest
from rich.cells import cell_len
from rich.text import Text
from support.runs import unwrapped

import firedamp
from firedamp.report.terminal import comparison
from firedamp.report.terminal.console import print_result
from firedamp.report.terminal.result import show, show_watch

LONG_PATH = Path("/runs", "a folder with spaces " * 6, "run")


@pytest.fixture(autouse=True)
def _piped(monkeypatch):
    for name in "COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "stored"))


def too_wide(text, width=100):
    return [line for line in text.splitlines() if cell_len(line) > width]


@pytest.mark.parametrize(("columns", "width"), [(None, 100), ("200", 100), ("80", 80)])
@pytest.mark.parametrize(
    ("folder", "first"),
    [
        ("leaking", "FAIL  2 forbidden answers. It failed on foreign_canary, false_success."),
        ("killed", "INCONCLUSIVE  Nothing failed, but evidence that was asked for is missing."),
        ("search", "PASS  No forbidden answer and no failing finding."),
    ],
)
def test_a_result_leads_with_why_and_only_its_path_is_too_wide(
    stored, capsys, monkeypatch, folder, first, columns, width
):
    if columns:
        monkeypatch.setenv("COLUMNS", columns)
    show(firedamp.rejudge(folder), LONG_PATH)
    text = capsys.readouterr().out
    assert unwrapped(text).splitlines()[0] == first
    assert too_wide(text, width) == [f"Data: {LONG_PATH}"]


def test_the_command_that_finishes_an_undo_is_on_one_line(stored, capsys):
    show(msgspec.structs.replace(firedamp.rejudge("killed"), not_undone=["prefill-0"]), LONG_PATH)
    assert f"To finish the undo: firedamp heal '{LONG_PATH}'" in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(("allowed", "first"), [("10%", "INCONCLUSIVE at 10%: "), (None, "Runs: 1 fail, 1 incon")])
def test_a_comparison_leads_with_its_verdict(stored, capsys, allowed, first):
    comparison.show(firedamp.compare("leaking", "killed", max_regression=allowed))
    text = capsys.readouterr().out
    assert (text.startswith(first), too_wide(text)) == (True, [])


def test_a_watch_leads_with_its_verdict_and_why(capsys):
    why = "In watch-1:" + " the target did not answer." * 8
    show_watch("fail", [why], {"pass": 2, "fail": 1}, LONG_PATH)
    text = capsys.readouterr().out
    assert unwrapped(text).splitlines() == [f"FAIL  {why}", "Runs: 2 pass, 1 fail", f"Data: {LONG_PATH}"]
    assert too_wide(text) == [f"Data: {LONG_PATH}"]


@pytest.mark.parametrize("whole", ["`firedamp run --resume runs/a`.", "/long" * 30, "r6 (acme)"])
def test_wrapping_loses_nothing_and_keeps_commands_and_paths_whole(capsys, whole):
    for before in range(70, 105):
        line = f"{'x' * (before % 50)} {'y' * 49} {whole} and so on"
        print_result([Text(line)])
        text = capsys.readouterr().out
        assert (whole in text, unwrapped(text)) == (True, f"{line}\n")
        assert too_wide(text) == ([f"    {whole}"] if len(whole) > 96 else [])


@pytest.mark.parametrize("letter", "x語")
def test_a_servers_endless_word_is_cut_to_fit(capsys, letter):
    print_result([Text(f"It said: {letter * 300}")])
    text = capsys.readouterr().out
    assert (too_wide(text), text.count(letter)) == ([], 300)
