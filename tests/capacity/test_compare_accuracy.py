"""Accuracy and verified tokens in `compare`."""

import pytest
from support import tiny
from support.reports import Page, stored

import firedamp
from firedamp.report.terminal.comparison import show


def run(path, *groups):
    """Each group is a task, its answers, and every how many of them is wrong."""
    fields = {"phase": "load", "blocks": 10, "lines": [1, 2], "asked_in": "own", "asked_at": 200, "verified_tokens": 50}
    answers = [(task, "loop" if at % every == 0 else None) for task, n, every in groups for at in range(1, n + 1)]
    records = [tiny.record(ask=task, damage=kind, sent_s=at, **fields) for at, (task, kind) in enumerate(answers)]
    return stored(path, records, tasks={20_000: groups[0][0]}, repeats_codes=True, floor="off")


def test_accuracy_and_verified_tokens_stand_beside_speed(tmp_path, capsys):
    runs = run(tmp_path / "a", ("copy", 400, 100)), run(tmp_path / "b", ("copy", 400, 5))
    comparison = firedamp.compare(*runs, max_regression="5%", html=tmp_path / "page.html")
    assert comparison.entries[0].figures["verified_tokens_per_s"].value == pytest.approx(49.5, 0.01)
    change = comparison.contrasts[0].changes["accuracy"]
    assert -0.25 < change.low < change.value < change.high < -0.15
    assert any(reason.startswith("The accuracy of") for reason in comparison.gate.reasons)
    show(comparison)
    for shown in " ".join(capsys.readouterr().out.split()), Page(tmp_path / "page.html").text():
        assert all(part in shown for part in ("80.0% (75.8% to 83.6%)", "verified tokens, /s", "like tasks"))


def test_a_harder_task_is_no_loss_of_accuracy(tmp_path):
    base = run(tmp_path / "a", ("copy", 200, 100))
    mixed, other = run(tmp_path / "b", ("lines", 100, 5), ("copy", 100, 100)), run(tmp_path / "c", ("repeat", 200, 100))
    comparison = firedamp.compare(base, mixed, other)
    assert comparison.contrasts[0].changes["accuracy"].value == pytest.approx(0)
    assert not {"accuracy", "verified_tokens_per_s"} & comparison.contrasts[1].changes.keys()
    assert firedamp.compare(base, other, max_regression="20%").gate.verdict == "pass"
