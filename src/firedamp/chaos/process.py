"""The process back end: nodes on this machine, known by a pid file and a start command.

A fault takes the node's descendants too, since engines run their schedulers in child processes.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from firedamp.record.journal import Identity, Undo
from firedamp.spec.target import Process

_CLOCK_SLACK_S = 2.0  # the kernel gives the time of boot, from which start times count, in whole seconds
_SIGNAL_WITHIN_S = 5.0
_DRAIN_WITHIN_S = 120.0
_STARTS_UP_S = 0.5  # a start command that fails in this time is a failed undo; a later failure is a failed recovery


def find(process: Process) -> psutil.Process | None:
    """The running node. A process that started after the pid file was written has only inherited its id."""
    try:
        pid_file = Path(process.pid_file)
        found = psutil.Process(int(pid_file.read_text()))
        ours = found.create_time() <= pid_file.stat().st_mtime + _CLOCK_SLACK_S
        return found if ours and _status(found) else None
    except (OSError, ValueError, psutil.Error):
        return None


def _status(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.is_running() and (status := process.status()) != psutil.STATUS_ZOMBIE:
            return status
    return None


def _identify(process: psutil.Process) -> Identity:
    return Identity(process.pid, round(process.create_time() - psutil.boot_time(), 2), psutil.boot_time())


def members(process: Process) -> list[Identity]:
    identities = []
    with contextlib.suppress(psutil.NoSuchProcess):
        root = find(process)
        for member in [root, *root.children(recursive=True)] if root else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                identities.append(_identify(member))
    return identities


def holds_us(process: Process) -> bool:
    return os.getpid() in {member.pid for member in members(process)}


def _living(identities: list[Identity]) -> list[psutil.Process]:
    living = []
    for identity in identities:
        with contextlib.suppress(psutil.NoSuchProcess):
            found = psutil.Process(identity.pid)
            now = _identify(found)
            # The time of boot moves when the clock is set, but not as far as a reboot moves it.
            same = (
                abs(now.after_boot_s - identity.after_boot_s) < 0.015 and abs(now.booted_at - identity.booted_at) < 30
            )
            if same and _status(found):
                living.append(found)
    return living


def _signal(identities: list[Identity], number: signal.Signals) -> None:
    for process in _living(identities):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _soon(condition: Callable[[], object], within_s: float) -> bool:
    give_up_at = time.monotonic() + within_s
    while not (held := bool(condition())) and time.monotonic() < give_up_at:
        time.sleep(0.02)
    return held


def is_up(process: Process) -> bool:
    return (found := find(process)) is not None and _status(found) != psutil.STATUS_STOPPED


def inject(undo: Undo) -> bool:
    """Whether the node is now gone or frozen."""
    root = undo.members[:1]
    if not _living(root):
        return False
    if undo.kind == "pause":
        _signal(undo.members, signal.SIGSTOP)
        return _soon(lambda: [_status(each) for each in _living(root)] == [psutil.STATUS_STOPPED], _SIGNAL_WITHIN_S)
    if undo.kind == "drain":
        _signal(root, signal.SIGTERM)  # it is for the node to stop its children
        return _soon(lambda: not _living(root), _DRAIN_WITHIN_S)
    _signal(undo.members, signal.SIGKILL)
    return _soon(lambda: not _living(undo.members), _SIGNAL_WITHIN_S)


def restore(undo: Undo, *, may_be_draining: bool) -> None:
    """Safe to repeat. Raises OSError or psutil.Error where it fails."""
    assert undo.process
    if undo.kind == "pause":
        _signal(undo.members, signal.SIGCONT)
    elif undo.kind == "drain" and may_be_draining:
        _soon(lambda: not _living(undo.members[:1]), _DRAIN_WITHIN_S)
    if find(undo.process):
        return
    log_path = Path(f"{undo.process.pid_file}.log")
    with log_path.open("ab") as log:
        # In a session of its own, so that it outlives this run and its Ctrl-C.
        node = subprocess.Popen(
            list(map(os.path.expandvars, undo.process.start)),
            cwd=undo.folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    Path(undo.process.pid_file).write_text(f"{node.pid}\n")  # at once, so that no second undo starts another
    with contextlib.suppress(subprocess.TimeoutExpired):
        if status := node.wait(_STARTS_UP_S):
            raise ChildProcessError(f"its start command exited with {status}; see {log_path}")


def by_hand(undo: Undo) -> str:
    assert undo.process
    if undo.kind == "pause" and _living(undo.members):
        return f"kill -CONT {' '.join(str(member.pid) for member in undo.members)}"
    return " ".join(f'"{word}"' if "$" in word else shlex.quote(word) for word in undo.process.start)
