"""Plug-ins as a user loads them."""

import os
import pickle
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest
from support.mock import says, workload
from support.plugins import EXAMPLE, forgotten_afterwards
from support.runs import Run, cli, write_yaml
from support.scraping import Recording

import firedamp
from firedamp.cluster.embedded import embedded_ray
from firedamp.spec.plugin_loader import load_plugins, loaded

WHOLE_RUN = """
from firedamp.plugins import Check, Finding, register_check

@register_check
class Never(Check):
    name, next_steps = "never", {"never_good": "Give up."}

    def result(self, run):
        yield Finding("never_good", "fail", 1, [], "No run is good.")
"""

EXPERIMENT = """
from firedamp.plugins import Experiment, register_experiment

class One:
    async def play(self, driver):
        recipe = driver.recipes.chosen(driver.serial(), driver.keys.first_tenant, "probe", 300, 32, sent_by="bookends")
        await driver.send(recipe)  # and returns None, which must not read as a driver that stopped

@register_experiment
class Bookends(Experiment):
    name = "bookends"

    async def before_load(self):
        await self.context.worker_pool.play(One())

    after_load = before_load
"""


@pytest.fixture
def example(tmp_path):
    (path := tmp_path / "control_tokens.py").write_text(EXAMPLE)
    with forgotten_afterwards():
        yield path


def with_control_tokens(request):
    return says(f"{request.answer} <|im_end|><|im_start|>")


@pytest.mark.ray
def test_the_manuals_example_fails_a_run_on_ray_and_shows_everywhere(serve, example, tmp_path):
    assert len(EXAMPLE.splitlines()) < 60
    metrics, mock = Recording(), serve(workload(with_control_tokens))
    small = {"requests": 4, "prompt_tokens": 400, "no_floor": True, "workers": 1}
    plan = write_yaml(tmp_path / "plan.yaml", faults=[{"kind": "stampede", "at": "50%", "for": "0.1s", "burst": 3}])
    chaos = {"chaos": plan, "yes": True}
    (picky := tmp_path / "picky.py").write_text(f"import os\nassert os.getpid() == {os.getpid()}, 'not here'")
    with embedded_ray(2):  # which a run joins as it would a cluster, so its nodes are checked
        run = Run(firedamp.run(target=mock.url, out="run", plugins=[example], watcher=metrics, **small, **chaos).folder)
        with pytest.raises(firedamp.InputError, match=r"Ray node .* can't load --plugin .*picky.py: .*not here"):
            firedamp.run(target=(unused := serve()).url, plugins=[picky], **small)
    assert unused.requests == []
    assert (run.verdict, run.findings) == ("fail", {("control_tokens", "fail")})
    # The driver took the facts, and the collector judged them.
    assert [(row["facts"][0]["value"], row["findings"]) for row in run.workload[:4]] == [(2, ["control_tokens"])] * 4
    flagged = sum(row["findings"] == ["control_tokens"] for row in run.rows)
    for scrape in metrics.before_the_end, metrics.scrape():
        assert scrape("findings_total", kind="control_tokens", severity="fail") == flagged
    assert [(fault["took_effect"], fault["detail"]) for fault in run.summary["faults"]] == [(True, "sent 3 at once")]
    assert all("stampede-1" in (run.folder / name).read_text() for name in ("report.html", "junit.xml"))
    assert "holds 2 control token(s)" in (run.folder / "report.html").read_text()
    failure = ET.parse(run.folder / "junit.xml").find(".//testcase[@name='control_tokens']/failure")
    assert "Next: Check the engine's chat template" in failure.text


def test_report_loads_nothing_unasked_and_keeps_what_failed(serve, example, tmp_path):
    (other := tmp_path / "other.py").write_text(WHOLE_RUN)
    run, flags = Run(tmp_path / "run"), ("--plugin", example, "--plugin", other)
    small = "--requests", 4, "--prompt-tokens", 400, "--no-floor"
    shown = cli("run", "--target", serve(workload(with_control_tokens)).url, "--out", run.folder, *small, *flags)
    assert (shown.status, "control_tokens" in shown.stdout, "No run is good." in shown.stdout) == (1, True, True)
    assert "other.py" not in run.everything() and "control_tokens.py" not in run.everything()
    before = run.summary["findings"]
    for _ in range(2):
        assert firedamp.rejudge(run.folder).verdict == "fail"
        assert (run.summary["findings"], loaded()) == (before, [])
        assert "the check control_tokens, which is not loaded" in " ".join(run.summary["missing_evidence"])
    assert cli("report", run.folder, *flags).status == 1
    assert (run.summary["findings"], run.summary["missing_evidence"]) == (before, [])


def test_a_sound_service_passes_and_a_run_without_facts_stores_none(serve, run, example):
    assert {row["facts"] for row in run(serve()).rows} == {None}
    result = run(serve(), plugins=[example, str(example)])
    assert (result.verdict, "control_tokens" in result.not_covered) == ("pass", False)


def test_an_experiment_sends_before_the_load_and_after_it(serve, run, example):
    example.write_text(EXPERIMENT)
    result = run(serve(), plugins=example)
    first, last = sorted(row["sent_at"] for row in result.rows if row["sent_by"] == "bookends")
    assert all(first < row["sent_at"] < last for row in result.workload)


def test_a_run_is_not_resumed_without_its_plugins(serve, run, tmp_path):
    (plugin := tmp_path / "control_tokens.py").write_text(EXAMPLE)
    with forgotten_afterwards():
        stopped = run(serve(), plugins=plugin, requests=500, max_total_tokens=30_000)
    with pytest.raises(firedamp.InputError, match="control_tokens; give the same --plugin"):
        firedamp.run(resume=stopped.folder, ray="off")


def test_a_plugin_that_is_first_given_on_resuming_keeps_its_failure(serve, run, tmp_path):
    (plugin := tmp_path / "never.py").write_text(WHOLE_RUN)
    stopped = run(serve(), requests=100, max_total_tokens=30_000)
    with forgotten_afterwards():
        firedamp.run(resume=stopped.folder, ray="off", plugins=plugin, max_total_tokens="1M")
    assert [found.kind for found in firedamp.rejudge(stopped.folder).findings] == ["never_good"]


def test_an_installed_plugin_is_loaded_unasked(play, example, tmp_path, monkeypatch):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[firedamp.plugins]\nacme = control_tokens\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert play(with_control_tokens).findings == {("control_tokens", "fail")}


def test_another_process_loads_a_module_that_it_lacks_and_a_package_off_its_path(example, tmp_path, monkeypatch):
    (package := tmp_path / "site/acme_checks").mkdir(parents=True)
    (package / "__init__.py").write_text(WHOLE_RUN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(package.parent)
    load_plugins(["control_tokens", "acme_checks"])
    example.unlink()
    worker = (
        "import pickle, sys; from firedamp.spec.plugin_loader import load_copies; from firedamp.judge import check;"
        "load_copies(pickle.load(sys.stdin.buffer)); print(*check.plugin_checks())"
    )
    said = subprocess.check_output([sys.executable, "-c", worker], input=pickle.dumps(loaded()), timeout=60)
    assert said.split() == [b"control_tokens", b"never"]


@pytest.mark.parametrize(
    ("name", "source", "words"),
    [
        ("gone.py", None, "No such file"),
        ("no_such_module", None, "No module named 'no_such_module'"),
        ("bad.py", "def (", r"SyntaxError.*line 1"),
        ("bad.py", "\n1 / 0", r"ZeroDivisionError.*\(bad.py, line 2\)"),
        ("bad.py", "raise SystemExit(0)", "SystemExit"),
        ("bad.py", EXAMPLE.replace('"control_tokens"', '"hang"'), "the finding 'hang', which another check has"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_plugin_is_named_before_anything_is_sent(serve, run, tmp_path, name, source, words):
    if source:
        (tmp_path / name).write_text(source)
    with pytest.raises(firedamp.InputError, match=f"--plugin {name}: .*{words}"):
        run(mock := serve(), plugins=name)
    assert (mock.requests, loaded()) == ([], [])


@pytest.mark.parametrize("command", ["check", "capacity", "watch", "locust", "plan", "rejudge", "compare"])
def test_every_command_takes_plugins(command):
    with pytest.raises(firedamp.InputError, match=r"--plugin gone\.py"):
        getattr(firedamp, command)("lab", plugins=["gone.py"])
