"""The hardest task that a model does reliably is chosen, and a fault is not taken for a weak model."""

import contextlib
import itertools
import json
import re

import pytest
from support import scribe
from support.scribe import Scribe, compose

import firedamp

QUICK = {"requests": 40, "concurrency": 4, "prompt_tokens": 500, "output_tokens": 128}


@pytest.fixture
def serve_scribe(monkeypatch):
    """Starts a scribe whose model fails to copy wherever `fails(question, prompt_words)` says so."""
    with contextlib.ExitStack() as stack:

        def start(*quirks, fails=lambda question, words: False):
            def model(read, budget, write_on):
                question, answer = " ".join(read[-45:]).rpartition("End.")[2], compose(read, budget, write_on)
                is_task = "exactly" in question or "word for word" in question
                return (
                    [*re.findall(r"Ticket \w+", question), "I'd rather not."]
                    if is_task and fails(question, len(read))
                    else answer
                )

            monkeypatch.setattr(scribe, "compose", model)
            return stack.enter_context(contextlib.closing(Scribe(*quirks)))

        yield start


@pytest.mark.parametrize(
    ("fails", "task", "asked"),
    [
        (lambda question, _: False, "lines", {"lines", "copy"}),
        (lambda question, _: "give line" in question, "copy", {"copy"}),
        (lambda question, _: "Ticket" in question, "repeat", {"repeat", "echo"}),
        (lambda question, _: True, "echo", {"echo"}),
    ],
    ids=["lines", "copy", "repeat", "echo"],
)
def test_each_model_gets_its_hardest_task_and_a_verdict(serve_scribe, run, fails, task, asked):
    result = run(serve_scribe("no-ignore-eos", fails=fails), **QUICK)
    assert (result.verdict, result.outcomes) == ("pass", {"useful"})
    assert result.summary["known_answers"]["tasks"] == {"400": task, "500": task}
    assert {row["ask"] for row in result.workload} == asked
    assert ("output beyond the ticket" in result.not_covered) == (task == "echo")
    assert result.summary["accuracy"]["worst_prompt_error"] < 0.005
    assert all(
        row["verified_tokens"] > 100 for row in result.workload if row["ask"] != "echo" and row["needle_block"] is None
    )


def test_a_model_that_weakens_with_length_gets_an_easier_task_there(serve_scribe, run):
    server = serve_scribe("no-ignore-eos", fails=lambda question, words: words > 2000)
    result = run(server, **QUICK | {"prompt_tokens": 6000, "requests": 4})
    assert result.summary["known_answers"]["tasks"] == {"400": "lines", "6000": "echo"}
    assert result.verdict == "pass"


def test_a_hidden_limit_leaves_the_shorter_lengths_to_try(serve_scribe, run):
    server = serve_scribe("no-ignore-eos")
    result = run(server, **QUICK | {"prompt_tokens": 40_000, "requests": 1, "context_tokens": 100_000})
    assert result.summary["known_answers"]["tasks"] == {"400": "lines", "5000": "lines"}


def test_salad_in_the_trials_is_a_finding_and_not_a_weak_model(serve_scribe, run):
    result = run(serve_scribe("late-salad"), **QUICK)
    assert result.summary["known_answers"]["tasks"] == {"400": "lines", "500": "lines"}
    assert (result.verdict, result.outcomes) == ("fail", {"unproven"})
    assert "late in the output" in result.finding("corrupt_output")["message"]


def test_a_long_system_prompt_and_an_odd_finish_reason_switch_nothing_off(serve_scribe, run, monkeypatch):
    usage, reply = Scribe.usage, scribe.Handler.event
    monkeypatch.setattr(Scribe, "usage", lambda self, stream, length, *rest: usage(self, stream, length + 360, *rest))
    odd = lambda body: json.dumps(body).replace('"length"', '"eos_token"') if isinstance(body, dict) else body  # noqa: E731
    monkeypatch.setattr(scribe.Handler, "event", lambda self, body: reply(self, odd(body)))
    result = run(serve_scribe("late-salad"), **QUICK | {"prompt_tokens": 900})
    assert {row["finish_reason"] for row in result.workload} == {"eos_token"}
    assert (result.verdict, result.outcomes) == ("fail", {"unproven"})


@pytest.mark.parametrize(("quirks", "verdict"), [(["hit-blank"], "fail"), ([], "pass")])
def test_check_still_contrasts_a_model_that_often_slips(serve_scribe, quirks, verdict):
    attempts = itertools.count()
    server = serve_scribe(
        "no-ignore-eos", *quirks, fails=lambda question, _: "Ticket" in question or next(attempts) % 3 == 0
    )
    server.context = 2048
    summary = firedamp.check(server.url, ray="off", out="out", seed=1, no_floor=True).summary
    assert (summary.verdict, set(summary.known_answers.tasks.values())) == (verdict, {"echo"})
    assert all("on cache hits" in found.message for found in summary.findings)


def test_a_scenario_can_ask_for_the_ticket_alone(serve_scribe, run, scenario):
    result = run(serve_scribe(), scenario(answers="echo"))
    assert {row["ask"] for row in result.rows} <= {"echo", "brief"}
    assert "output beyond the ticket (no task was set)" in result.not_covered


@pytest.mark.parametrize("flags", [{"live": True}, {"max_total_tokens": 10_000_000}])
def test_wrong_answers_bring_no_added_traffic_to_a_live_target_or_a_budget(serve_scribe, run, flags):
    result = run(serve_scribe("scrambled"), **QUICK | flags)
    assert any(row["damage"] for row in result.workload)
    assert not any(row["role"] == "audit" for row in result.rows)
