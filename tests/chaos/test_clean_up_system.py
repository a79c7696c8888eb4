"""Whatever happens to a run, its faults are undone."""

import asyncio
import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
import unittest.mock
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace
from support import tiny
from support.labs import journal_of
from support.mock import Mock
from support.runs import Run, cli, finished, started, wait_until, write_yaml

from firedamp.chaos.backends import process
from firedamp.chaos.fault import ScheduledFault
from firedamp.chaos.nodes import NodeFault, NodeFaultServices
from firedamp.record import journal
from firedamp.record.store import state_folder
from firedamp.spec.plan import Fault
from firedamp.spec.target import Commands, Node, Process

# A node with a child process, as real engines have.
NODE = ["/bin/sh", "-c", "sleep 200 & wait"]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def node():
    with subprocess.Popen(NODE, start_new_session=True) as first:
        Path("node.pid").write_text(str(first.pid))
        wait_until(psutil.Process(first.pid).children)
        yield psutil.Process(first.pid)
        for pid in {first.pid, int(Path("node.pid").read_text())}:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


@pytest.fixture
def arguments():
    with Mock(prefill_s_per_token=1e-4) as mock:

        def arguments(kind, lasts="100s", **how):
            how = how or {"process": {"pid_file": "node.pid", "start": NODE}}
            nodes = [{"name": "victim", "role": "engine"} | how, {"name": "spare", "role": "engine"}]
            write_yaml(Path("target.yaml"), url=mock.url, nodes=nodes, recover_within="5s")
            write_yaml(Path("plan.yaml"), faults=[{"kind": kind, "role": "engine", "at": "20%", "for": lasts}])
            write_yaml(Path("scenario.yaml"), phases=[{"name": "load", "duration": "2s", "concurrency": 2}])
            return (
                "run",
                "scenario.yaml",
                "--target=target.yaml",
                "--chaos=plan.yaml",
                "--no-floor",
                "--yes",
                "--out=out",
            )

        yield arguments


def events():
    return [entry["event"] for entry in journal_of("out")] if Path("out/faults.jsonl").exists() else []


def frozen(node):
    return [member.status() == psutil.STATUS_STOPPED for member in (node, *node.children())]


def guardian():
    """Whoever else has this test's journal on its command line."""
    wanted = str(Path("out/faults.jsonl").resolve())
    (found,) = (each for each in psutil.process_iter(["cmdline"]) if wanted in (each.info["cmdline"] or []))
    return found


def test_the_guardian_thaws_a_node_within_ten_seconds_of_kill_9(node, arguments):
    with started(*arguments("pause"), start_new_session=True) as run:
        wait_until(lambda: "injected" in events())
        assert frozen(node) == [True, True]
        os.killpg(run.pid, signal.SIGKILL)
    wait_until(lambda: frozen(node) == [False, False], within_s=10)
    wait_until(lambda: events()[-1] == "undone")
    assert cli("report", "out").status == 3


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        *(("kill", ["out"]), ("pause", [])),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("kill", []), ("pause", ["out"]))),
    ],
)
def test_heal_does_the_same_by_hand_and_is_safe_twice(node, arguments, kind, named):
    with started(*arguments(kind)):
        wait_until(lambda: "injected" in events())
        assert cli("heal").stdout == "Nothing is left to undo.\n"  # it leaves a run that is alive alone
        guardian().kill()
    assert "firedamp heal out" in cli("report", "out").stdout
    assert cli("heal", *named)[:2] == (0, f"victim, after {kind}-engine-1: undone\n")
    healed = psutil.Process(int(Path("node.pid").read_text()))
    assert (healed == node, any(frozen(healed))) == (kind == "pause", False)
    assert cli("heal", *named)[:2] == (0, "Nothing is left to undo.\n")
    assert int(Path("node.pid").read_text()) == healed.pid


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_heals_before_it_reports(node, arguments, number):
    with started(*arguments("pause")) as run:
        wait_until(lambda: "injected" in events())
        run.send_signal(number)
        assert finished(run).status == 3
    assert (frozen(node), events()[-1]) == ([False, False], "undone")


def test_a_process_that_only_has_the_same_id_is_left_alone(node, arguments):
    os.utime("node.pid", (0, 0))  # written long before this process began
    output = cli(*arguments("kill"))
    assert (output.status, "names no running process" in output.stderr, node.is_running()) == (2, True, True)

    os.utime("node.pid")
    spec = Process("node.pid", NODE)
    earlier = [replace(member, after_boot_s=member.after_boot_s - 1) for member in process.members(spec)]
    undo = journal.Undo("victim", "kill", socket.gethostname(), ".", spec, earlier)
    assert not process.ProcessBackend().inject(undo, lambda _: None)
    assert node.status() != psutil.STATUS_ZOMBIE


def commands(**changed):
    usual = {
        "inject": "cat out/faults.jsonl out/.undo-* > seen; touch down",
        "undo": "rm down",
        "verify": "test ! -e down",
    }
    return {"commands": {"kill": usual | changed}}


def test_commands_run_once_their_undo_is_in_the_journal(arguments):
    assert cli(*arguments("kill", "10%", **commands())).status == 0
    assert all(words in Path("seen").read_text() for words in ('"event":"injecting"', '"undo":"rm down"'))
    assert "rm down" not in Run("out").everything()
    assert not Path("down").exists()
    with Path("out/faults.jsonl").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)  # no guardian is left holding it


@pytest.mark.parametrize(("inject", "why"), [("true", "it is still up"), ("exit 7", "inject command exited with 7")])
def test_a_fault_that_changed_nothing_is_inconclusive(arguments, inject, why):
    output = cli(*arguments("kill", "10%", **commands(inject=inject)))
    assert (output.status, why in Run("out").missing, Run("out").summary["not_undone"]) == (3, True, [])


def test_a_failed_undo_is_said_loudly_with_the_command_that_finishes_it(arguments):
    output = cli(*arguments("kill", "10%", **commands(undo="test -e fixed && rm down")))
    assert output.status == 3
    assert "UNDO FAILED: victim" in output.stderr
    for words in "STILL DOWN", "By hand: run commands.kill.undo of victim", "firedamp heal out":
        assert words in output.stdout
    assert cli("heal", "out").status == 1
    Path("fixed").touch()
    assert (cli("heal").status, Path("down").exists()) == (0, False)


@pytest.mark.parametrize(("start", "why"), [([sys.executable + "-gone"], "not found"), (["sleep", "$UNSET"], "$UNSET")])
def test_a_node_that_could_not_be_started_again_is_not_killed(node, arguments, start, why):
    output = cli(*arguments("kill", process={"pid_file": "node.pid", "start": start}))
    assert (output.status, why in output.stderr, node.is_running()) == (2, True, True)


@pytest.mark.parametrize(("script", "status"), [("exit 1", 3), ("sleep 1; exit 1", 1)])
def test_a_node_that_dies_as_it_starts_is_left_for_heal(node, arguments, script, status):
    output = cli(*arguments("kill", "10%", process={"pid_file": "node.pid", "start": ["sh", "-c", script]}))
    assert (output.status, "firedamp heal out" in output.stdout) == (status, True)


def test_an_undo_that_succeeds_and_brings_nothing_back_is_left_for_heal(arguments):
    output = cli(*arguments("kill", "10%", **commands(undo="true")))
    assert (output.status, Run("out").findings, "firedamp heal out" in output.stdout) == (
        1,
        {("no_recovery", "fail")},
        True,
    )
    assert cli("heal", "out").status == 0


def test_the_guardian_waits_for_an_inject_command_that_outlives_the_run(arguments):
    with started(
        *arguments("kill", **commands(inject="touch begun; sleep 2; touch down", undo="rm -f down; touch undone"))
    ):
        wait_until(Path("begun").exists)
    wait_until(Path("undone").exists)
    time.sleep(2.5)
    assert not Path("down").exists()


def test_a_pid_file_that_names_something_else_is_no_kill(node, arguments):
    with Mock() as bystander:
        output = cli(*arguments("kill", "10%", url=bystander.url, process={"pid_file": "node.pid", "start": NODE}))
    assert (output.status, "its URL still answers" in Run("out").missing) == (3, True)


def left_down(name):
    """A listed run that has died with a node down."""
    Path(name).mkdir()
    Path(f"{name}.down").touch()
    path = Path(name, journal.FILE_NAME)
    path.touch()
    undo = journal.Undo(name, "kill", "", str(Path.cwd()), commands=Commands("true", f"rm {name}.down", "false"))
    journal.append(path, "kill-1", "injecting", undo=[undo])
    listings = state_folder() / "unhealed"
    listings.mkdir(parents=True, exist_ok=True)
    (listings / name).symlink_to(path.resolve())
    return path


def test_a_run_that_cannot_be_read_is_named_and_keeps_no_other_down():
    left_down("a").write_text("damaged\n")
    left_down("b").parent.rename("moved")
    left_down("c")
    output = cli("heal")
    assert (output.status, output.stdout, Path("c.down").exists()) == (1, "c, after kill-1: undone\n", False)
    damaged, moved = output.stderr.splitlines()
    assert "NOT HEALED" in damaged and "a/faults.jsonl is damaged" in damaged
    assert "NOT HEALED" in moved and f"{Path('b').resolve()} has gone" in moved


def test_a_fault_that_is_stopped_before_it_is_injected_has_nothing_to_undo(node):
    victim = Node("victim", "engine", process=Process("node.pid", NODE))
    health, note, watcher = unittest.mock.AsyncMock(), unittest.mock.Mock(), unittest.mock.Mock()
    health.work_on.side_effect = asyncio.CancelledError
    node_fault = NodeFault(
        ScheduledFault("drain-1", Fault("drain", role="engine"), [victim]),
        NodeFaultServices(tiny.manifest(), health, note, watcher),
    )
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(node_fault.inject(1, 0))
    assert asyncio.run(node_fault.undo())
    assert (note.mock_calls, watcher.mock_calls) == ([], [])
