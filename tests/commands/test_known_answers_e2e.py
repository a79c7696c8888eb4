"""Known answers in each command: a reference, a watch, a capacity search, and the estimates of cost."""

import contextlib
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from support import tiny
from support.reports import Page
from support.runs import Run, cli, write_yaml
from support.scribe import Scribe

import firedamp
from firedamp.api.keywords import read_options
from firedamp.commands.check import describe_audit
from firedamp.commands.watch import token_plan
from firedamp.commands.watch.command import run_watch
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Audit
from firedamp.report import words
from firedamp.report.monitoring.metrics import Metrics
from firedamp.spec.command_options import WatchOptions

QUICK = {"no_floor": True, "prompt_tokens": 400, "output_tokens": 128, "seed": 1}


class Slipping(Scribe):
    """Puts a plausible word in the place of another, in every so many answers."""

    every = 1

    def write(self, answer, budget, nth, cached):
        return answer if nth % self.every else [{"checked": "found"}.get(word, word) for word in answer]


@pytest.fixture
def scribe():
    def start(*quirks, slips_every=None):
        server = stack.enter_context(contextlib.closing((Slipping if slips_every else Scribe)(*quirks)))
        server.every = slips_every
        return server.url

    with contextlib.ExitStack() as stack:
        yield start


def test_a_build_that_is_wrong_from_the_start_fails_only_against_a_reference(scribe, run, scenario):
    sound, wrong, load = scribe(), scribe(slips_every=1), QUICK | {"requests": 16, "concurrency": 8}
    trusted, alone = run(sound, **load), run(wrong, **load)
    assert (alone.verdict, "output beyond the ticket" in alone.not_covered) == ("pass", True)
    held = run(wrong, reference=trusted.folder, **load)
    assert "against 0 of 16 in the reference, run-0." in held.finding("corrupt_output")["message"]
    assert (held.verdict, "Held against run-0" in Page(held.folder).text()) == ("fail", True)
    assert run(sound, reference=trusted.folder, **load).verdict == "pass"
    for folder, why in ("absent", "absent"), (alone.folder, "no checked answers"), (held.folder, "itself failed"):
        with pytest.raises(firedamp.InputError, match=f"--reference.*{why}"):
            firedamp.check(sound, reference=folder)
    with pytest.raises(firedamp.InputError, match="answers: free"):
        run(sound, scenario(answers="free"), reference=trusted.folder)
    refused = cli("check", sound, "--reference", "absent")
    assert (refused.status, "--reference: " in refused.stderr) == (2, True)


class Briefly(Metrics):
    """A watch's metrics, and its clock, on which time is up once a few probes have been answered."""

    now_s = 0

    def pulse(self, pulse):
        super().pulse(pulse)
        self.now_s = 60 if pulse.counts["answers", "returned"] >= 5 else 0


def watch(url):
    metrics = Briefly()
    options = read_options("watch", target=url, rate=10, out="runs", live=True, watcher=metrics, **QUICK)
    return run_watch(options, WatchOptions(duration_s=60), lambda: metrics.now_s), metrics


def test_a_watch_fails_on_corrupt_output_and_its_metrics_say_so(scribe):
    watched, metrics = watch(scribe("late-salad"))
    assert (watched.exit_status, "checked answers went wrong" in watched.reasons[0]) == (1, True)
    values = {(s.name, *s.labels.values()): s.value for family in metrics.collect() for s in family.samples}
    assert values["firedamp_last_corrupt_timestamp_seconds",] > 0
    assert values["firedamp_findings_total", "corrupt_output", "fail"] == 1


def test_a_watch_plans_for_the_trials_of_a_model_that_slips(scribe):
    watched, _ = watch(scribe(slips_every=9))
    (folder,) = Path("runs").iterdir()
    manifest, trials = RunFolder(folder).read_manifest(), [row for row in Run(folder).rows if row["role"] == "probe"]
    assert (watched.verdict, any(row["damage"] for row in trials)) == ("pass", True)
    unchecked = tiny.manifest(scenario=replace(manifest.scenario, answers="echo"), floor="off")
    planned = [token_plan.plan_tokens(each, WatchOptions(), long=False).set_up_tokens for each in (manifest, unchecked)]
    assert planned[0] - planned[1] >= sum(row["prompt_tokens"] + row["output_tokens"] for row in trials if row["lines"])


def search(url, rate):
    """A step's requests all come at once, so its backlog can only shrink."""
    scenario = write_yaml(Path("burst.yaml"), phases=[{"name": "load", "duration": 1, "rate": 1, "burst": rate}])
    pace = {"rate": rate, "max_rate": rate, "duration": 1, "warm_up": 0.1, "first_token": "1m", "useful_share": "99%"}
    return firedamp.capacity(scenario, target=url, ray="off", **pace | QUICK)


def test_a_capacity_step_with_corrupt_output_fails(scribe):
    found, _ = search(scribe("late-salad"), 5)
    assert ([step.fate for step in found.curve], found.findings[0].kind) == (["failed"], "corrupt_output")


def test_slips_lower_no_capacity_and_its_headline_has_verified_tokens(scribe):
    found, folder = search(scribe(slips_every=12), 12)
    assert (found.met_rate, bool(found.known_answers.damage)) == (12, True)
    assert 0 < (rate := found.held.useful_throughput).verified_tokens_per_s <= rate.output_tokens_per_s
    assert "verified output tokens" in Page(folder).text("outcome-counts")
    assert words.known_answers(found) in Page(folder).text()
    assert "output verified" in (folder / "summary.md").read_text()
    assert "speculative decoding" in " ".join(found.not_covered)
    assert {"accuracy", "verified_tokens_per_s"} < firedamp.compare(folder, folder).entries[0].figures.keys()


def test_plan_and_check_own_up_to_the_trials_and_the_rounds(scribe):
    planned = "\n".join(firedamp.plan(target=scribe(), requests=10, **QUICK))
    assert "trials that choose the tasks: about 2,400 prompt tokens, and 8,000 or more" in planned
    assert "In all: about 6,400 prompt" in planned
    assert "Only after wrong answers, rounds that look for their cause come on top: usually 4 and at most 24" in planned
    assert "rounds" not in "\n".join(firedamp.plan(target=scribe(), requests=10, live=True, **QUICK))
    checked, unchecked = (
        "\n".join(describe_audit(tiny.manifest(audit=Audit(1, 2), scenario=tiny.scenario(answers=answers))))
        for answers in ("known", "echo")
    )
    total, trials, *_, each = (int(n.replace(",", "")) for n in re.findall(r"about ([\d,]+) prompt", checked))
    assert f"Cost: about {total - trials - 4 * each:,} prompt tokens" in unchecked
