"""A full disk, and a signal to the whole process group, end a run in good order."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.disks import fill, small_disk
from support.games import DOWN, game_day, leaky, until_shown
from support.killing import check_against, stored
from support.mock import Mock
from support.runs import Run, cli, finished, started, wait_until

import firedamp
from firedamp.chaos.healing import heal_runs
from firedamp.record import journal
from firedamp.spec.target import Commands


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        yield disk


@pytest.mark.parametrize("ray", ["off", pytest.param("local", marks=[pytest.mark.slow, pytest.mark.ray])])
def test_a_full_disk_stops_the_load_and_keeps_the_finding(disk, tmp_path, ray):
    mocks, out, log = [], disk / "out", tmp_path / "log"
    with Mock(leaky(mocks), prefill_s_per_token=1e-4) as mock, log.open("w") as shown:
        mocks.append(mock)
        command = [sys.executable, "-m", "firedamp", *game_day(mock, out), f"--ray={ray}"]
        with subprocess.Popen(command, stdout=shown, stderr=shown) as run:
            try:
                until_shown(log, "foreign_canary")
                wait_until(DOWN.exists)
                fill(disk)
                wait_until(lambda: not DOWN.exists(), 10)
                assert run.wait(30) == 1
            finally:
                run.kill()
    error = log.read_text().splitlines()[-1]
    assert f"{out}/" in error
    assert "No space left on device" in error
    assert not list(out.rglob("*.tmp"))
    report = cli("report", out)
    assert (report.status, "FAIL" in report.stdout, "foreign_canary" in report.stdout) == (1, True, True)
    assert "No space left on device" in report.stderr


def test_a_run_that_filled_its_disk_is_inconclusive_and_resumes_once_there_is_room(disk):
    out = disk / "out"
    with Mock(prefill_s_per_token=2e-5) as mock:
        # Enough of them that the one in flight, which is lost, stays under 1%.
        flags = "--target", mock.url, "--no-floor", "--requests=500", "--concurrency=1", "--prompt-tokens=400"
        with started("run", *flags, "--out", out) as run:
            wait_until(lambda: len(list(out.glob("segments/*.arrow"))) > 1)
            fill(disk)
            output = finished(run)
        assert (output.status, "INCONCLUSIVE" in output.stdout) == (3, True)
        (disk / "filler").unlink()
        summary = firedamp.run(resume=out, ray="off").summary
        assert summary.verdict == "pass", summary.missing_evidence
    assert len({request.id for request in mock.requests}) == len(mock.requests)


def test_heal_undoes_everything_though_it_can_note_nothing(disk):
    (path := disk / journal.FILE_NAME).touch()
    for name in "ab":
        Path(name).touch()
        commands = Commands("true", f"rm {name}", f"test ! -e {name}")
        undo = journal.Undo(name, "kill", os.uname().nodename, str(Path.cwd()), commands=commands)
        journal.append(path, name, "injecting", undo=[undo])
    with path.open("ab") as file:
        file.write(b"\n" * (-file.tell() % os.statvfs(disk).f_bsize))
    fill(disk)
    assert [step.failure for step in heal_runs(disk)] == [None, None]
    assert (Path("a").exists(), Path("b").exists(), len(journal.read(path))) == (False, False, 2)


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_on_ray_heals_flushes_and_reports(number):
    with Mock(prefill_s_per_token=1e-4) as mock:
        command = [sys.executable, "-m", "firedamp", *game_day(mock, "out"), "--ray=local"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, start_new_session=True, **pipes) as run:
            try:
                wait_until(DOWN.exists, 90)
                os.killpg(run.pid, number)
                output = finished(run)
            finally:
                run.kill()
    assert (output.status, DOWN.exists(), "Traceback" in output.text) == (3, False, False), output.text
    assert f"interrupted ({number.name})" in Run("out").missing
    assert (Run("out").summary["outcomes"]["lost"], Run("out").summary["gaps"]) == (0, [])
    check_against(mock, stored(Path("out")))
