"""What a release offered is still offered, and what it stored still opens. Nothing in tests/stored is ever edited."""

import hashlib
import json
import shutil
from pathlib import Path

import msgspec
import pytest
from support import interface
from support.killing import stored
from support.runs import Run, cli

import firedamp
from firedamp.drive.bodies import Bodies
from firedamp.record.folder import RunFolder
from firedamp.record.rows import to_record
from firedamp.spec.plan import load_plan
from firedamp.spec.scenario import load_scenario
from firedamp.spec.target import load_target

TESTS = Path(__file__).parents[1]
# Severities that were wrong when these runs were stored. CHANGELOG.md tells of each.
CORRECTED = {("leaking", "false_success"): "fail"}


def test_the_interface_has_lost_nothing_and_all_of_it_is_pinned():
    pinned, offered = set((TESTS / "interface.txt").read_text().splitlines()), interface.offered()
    assert sorted(pinned - offered) == [], "users rely on these"
    assert sorted(offered - pinned) == [], "add these to tests/interface.txt"


@pytest.fixture(params=sorted(path.name for path in TESTS.glob("stored/format-*")))
def copy(request, tmp_path):
    return Path(shutil.copytree(TESTS / "stored" / request.param, tmp_path / "stored"))


def differences(then, now, path=""):
    """Keys may have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [found for key in then for found in differences(then[key], now.get(key, "gone"), f"{path}.{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [found for pair in zip(then, now, strict=True) for found in differences(*pair, path)]
    return [] if now == (pytest.approx(then) if isinstance(then, float) else then) else [(path, then, now)]


def test_only_an_added_key_is_no_difference():
    assert differences({"a": [{"b": 1}]}, {"a": [{"b": 1, "c": 2}]}) == []
    assert differences({"a": [1], "b": None}, {"a": [2]}) == [(".a", 1, 2), (".b", None, "gone")]


@pytest.mark.parametrize(("kind", "load"), [("scenario", load_scenario), ("target", load_target), ("plan", load_plan)])
def test_a_stored_file_means_what_it_meant(copy, kind, load):
    path = copy / f"{kind}.yaml"
    meaning = msgspec.json.encode(load(path if kind == "target" else str(path))).decode().replace(f"{copy}/", "")
    assert differences(json.loads(path.with_suffix(".json").read_text()), json.loads(meaning)) == []


@pytest.mark.parametrize(("name", "verdict"), [("leaking", "fail"), ("killed", "inconclusive")])
def test_a_stored_run_is_judged_as_it_was(copy, name, verdict):
    run = Run(copy / name)
    then = run.summary
    for finding in then["findings"]:
        finding["severity"] = CORRECTED.get((name, finding["kind"]), finding["severity"])
    assert firedamp.rejudge(run.folder).verdict == verdict
    facts = "verdict", "complete", "outcomes", "useful_throughput"
    assert differences({key: then[key] for key in facts}, run.summary) == []
    for key, fields in ("findings", ("kind", "severity", "count", "requests")), ("faults", ("fault", "took_effect")):
        assert differences([{field: each[field] for field in fields} for each in then[key]], run.summary[key]) == []
    assert (run.folder / "report.html").exists()


def test_a_stored_runs_prompts_are_rebuilt_as_they_were_sent(copy):
    bodies, rows = Bodies(RunFolder(copy / "leaking").read_manifest()), stored(copy / "leaking")
    sent = json.loads((copy / "leaking-prompts.json").read_text())
    assert len(sent) > 20
    for request, digest in sent.items():
        body = json.loads(b"".join(bodies.build(to_record(rows[request])).chunks))
        assert hashlib.sha256(json.dumps(body["messages"]).encode()).hexdigest()[:16] == digest, request


def test_a_stored_search_opens_and_compares(copy):
    then = json.loads((copy / "search/capacity.json").read_text())
    assert firedamp.rejudge(copy / "search").verdict == then["verdict"]
    now = json.loads((copy / "search/capacity.json").read_text())
    assert differences([{key: step[key] for key in ("rate", "fate")} for step in then["curve"]], now["curve"]) == []
    assert firedamp.compare(copy / "search", copy / "search").exit_status == 0


def test_each_exit_status_keeps_its_meaning(copy):
    statuses = {"search/step-01": 0, "leaking": 1, "no-such-run": 2, "killed": 3}
    assert {name: cli("report", copy / name).status for name in statuses} == statuses
