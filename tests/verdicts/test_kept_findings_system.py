"""A failing finding that a run has seen stays, whether later rows dilute it or its own rows can't be stored."""

import pytest
from support.disks import fill, small_disk
from support.leaking import Leaking
from support.mock import Mock, says, workload
from support.runs import Run, cli, wait_until, write_yaml

import firedamp
from firedamp.drive import collector, driver, outbox
from firedamp.drive.protocols import WorkerLost
from firedamp.record.folder import RunFolder
from firedamp.record.unfinished import Unfinished
from firedamp.runner.events import Watcher

FLAGS = {"prompt_tokens": 400, "no_floor": True}
LOAD = FLAGS | {"requests": 300, "concurrency": 2, "ray": "off"}


@pytest.fixture(autouse=True)
def _quick_commits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(collector, "COMMIT_EVERY_S", 0.05)
    monkeypatch.setattr(driver, "FLUSH_EVERY_S", 0.05)


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        yield disk


@pytest.fixture
def shown(monkeypatch):
    """The kinds of finding that runs in this process show as they go."""
    kinds = []
    monkeypatch.setattr(Watcher, "found", lambda _, finding: kinds.append(finding.kind))
    return kinds


def leak_of(result):
    (finding,) = [finding for finding in result.findings if finding.kind == "foreign_canary"]
    return finding


def unfinished(command, **flags):
    with pytest.raises(Unfinished) as raised:
        command(**flags)
    return raised.value


@pytest.mark.parametrize(
    "leaks",
    [{"at": 20, "leaks": 1}, {"at": 60, "leaks": 45, "early": [2]}, {"at": 30, "leaks": 1, "finishes": False}],
    ids=["one", "many, after one that was stored", "in flight"],
)
def test_leaks_that_begin_as_the_disk_fills(disk, shown, leaks):
    out = disk / "out"
    with Leaking(lambda: fill(disk), **leaks) as mock:
        error = unfinished(firedamp.run, target=mock.url, out=out, **LOAD)
        assert (error.exit_status, shown) == (1, ["foreign_canary"])
        found = leak_of(error.result)
        # The last that the mock wrote may not have been read before the run hung up.
        assert set(mock.leaked[:-2] or mock.leaked) <= set(found.requests) <= set(mock.leaked)
        assert error.result.outcomes["forbidden"] == found.count == len(found.requests)
        assert leak_of(unfinished(firedamp.rejudge, run=out).result) == found
        (disk / "filler").unlink()
        before = len(mock.leaked)
        summary = firedamp.run(resume=out, ray="off").summary
    count = found.count + len(mock.leaked) - before
    assert (summary.verdict, summary.complete, summary.outcomes["forbidden"]) == ("fail", True, count)
    assert (leak_of(summary).count, bool(leak_of(summary).next_step)) == (count, True)
    assert [(band.outcomes["forbidden"], band.leak_rate_under) for band in summary.bands] == [(count, None)]
    assert firedamp.rejudge(out) == summary
    assert [entry.verdict for entry in firedamp.compare(out, out).entries] == ["fail", "fail"]
    assert all("foreign_canary" in (out / name).read_text() for name in ("report.html", "junit.xml", "summary.md"))


@pytest.mark.parametrize(
    "command",
    [
        "run --duration=30s",
        pytest.param("locust --headless --run-time=30s --ray=off", marks=pytest.mark.slow),
        pytest.param("capacity --rate=20 --yes --ray=local", marks=[pytest.mark.slow, pytest.mark.ray]),
    ],
)
def test_a_command_shows_a_leak_that_it_could_not_store(disk, command):
    with Leaking(lambda: fill(disk), at=5, leaks=1) as mock:
        output = cli(*command.split(), "--target", mock.url, "--no-floor", "--prompt-tokens=400", "--out", disk / "out")
    assert (output.status, "fail foreign_canary x1" in output.stderr) == (1, True), output.text
    assert "1 forbidden" in output.stdout


def test_a_search_fails_on_leaks_that_it_could_not_store(disk):
    with Leaking(lambda: fill(disk), at=3, leaks=1) as mock:
        flags = {"rate": 50, "duration": 5, "yes": True, "ray": "off"} | FLAGS
        error = unfinished(firedamp.capacity, target=mock.url, out=disk / "out", **flags)
    assert (error.exit_status, error.result.outcomes["forbidden"]) == (1, 1)
    (disk / "filler").unlink()
    assert leak_of(firedamp.rejudge(disk / "out")).count == 1


def test_a_watch_fails_on_leaks_that_it_could_not_store(disk):
    with Leaking(lambda: fill(disk), at=2, leaks=1) as mock:
        watched = firedamp.watch(target=mock.url, out=disk / "out", rate=20, duration=2, no_floor=True)
    assert watched.exit_status == 1


@pytest.mark.parametrize("at", [1, 40])
def test_leaks_that_begin_as_the_collector_dies_for_good(tmp_path, monkeypatch, shown, at):
    async def gone(*_, **__):
        raise WorkerLost

    def kill():
        for name in "start", "accept", "progress", "close", "salvage":
            monkeypatch.setattr(collector.Collector, name, gone, raising=False)
        monkeypatch.setattr(outbox, "UNSTORED_FOR_S", 0.5)

    with Leaking(kill, at=at, leaks=1) as mock:
        summary = firedamp.run(target=mock.url, out=tmp_path / "out", **LOAD).summary
    assert (summary.verdict, summary.outcomes["forbidden"], shown) == ("fail", 1, ["foreign_canary"])


@pytest.mark.parametrize(("bad", "requests"), [(20, 300), (30, 450)])
def test_a_loss_of_recall_that_later_rows_dilute(tmp_path, monkeypatch, shown, bad, requests):
    out, garbled = tmp_path / "out", []

    def stored_garbage():
        stored = (row for rows in RunFolder(out).rows() for row in rows.select(["role", "outcome"]).to_pylist())
        return sum(row == {"role": "workload", "outcome": "unproven"} for row in stored)

    def script(request):
        if request.prompt_tokens < 1024:
            return None
        if len(garbled) < bad:
            garbled.append(request.id)
            return says("Nothing of the kind.")
        if len(garbled) == bad:
            wait_until(lambda: stored_garbage() == bad)
            garbled.append(None)
        return None

    monkeypatch.setattr(collector, "COMPARE_EVERY_S", 0)
    phases = [
        {"name": "short", "requests": 60, "concurrency": 4, "prompt_tokens": 400},
        {"name": "bad", "requests": bad + 1, "concurrency": 1, "prompt_tokens": 1200},
        {"name": "sound", "requests": requests, "concurrency": 4, "prompt_tokens": 1200},
    ]
    scenario = write_yaml(tmp_path / "scenario.yaml", phases=phases)
    with Mock(workload(script)) as mock:
        summary = firedamp.run(scenario, target=mock.url, out=out, no_floor=True, ray="off").summary
    assert (summary.verdict, shown.count("recall_lost")) == ("fail", 1)
    assert set(Run(out).finding("recall_lost")["requests"]) <= set(garbled)
    assert Run(out).finding("recall_lost")["next_step"]
    assert firedamp.rejudge(out) == summary
