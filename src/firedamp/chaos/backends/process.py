"""The process back end: nodes on this machine, known by a pid file and a start command.

A fault takes the node's descendants too, since engines run their schedulers in child processes.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from firedamp.record.journal import Identity, Undo
from firedamp.spec.target import Process

KINDS = ("kill", "drain", "pause")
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


def identify(process: psutil.Process) -> Identity:
    return Identity(process.pid, round(process.create_time() - psutil.boot_time(), 2), psutil.boot_time())


def members(process: Process) -> list[Identity]:
    identities = []
    with contextlib.suppress(psutil.NoSuchProcess):
        root = find(process)
        for member in [root, *root.children(recursive=True)] if root else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                identities.append(identify(member))
    return identities


def holds_us(process: Process) -> bool:
    return os.getpid() in {member.pid for member in members(process)}


def living(identities: list[Identity]) -> list[psutil.Process]:
    found_alive = []
    for identity in identities:
        with contextlib.suppress(psutil.NoSuchProcess):
            found = psutil.Process(identity.pid)
            now = identify(found)
            # The time of boot moves when the clock is set, but not as far as a reboot moves it.
            same = (
                abs(now.after_boot_s - identity.after_boot_s) < 0.015 and abs(now.booted_at - identity.booted_at) < 30
            )
            if same and _status(found):
                found_alive.append(found)
    return found_alive


def _signal(identities: list[Identity], number: signal.Signals) -> None:
    for process in living(identities):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def soon(condition: Callable[[], object], within_s: float) -> bool:
    give_up_at = time.monotonic() + within_s
    while not (held := bool(condition())) and time.monotonic() < give_up_at:
        time.sleep(0.02)
    return held


def is_up(process: Process) -> bool:
    return (found := find(process)) is not None and _status(found) != psutil.STATUS_STOPPED


def _unknown_kind(undo: Undo) -> OSError:
    return OSError(f"{undo.kind!r} is not a fault that this version knows for a process ({', '.join(KINDS)})")


def inject(undo: Undo) -> bool:
    """Whether the node is now gone or frozen. Raises OSError for a kind of fault that a process can't have."""
    root = undo.members[:1]
    if not living(root):
        return False
    if undo.kind == "pause":
        _signal(undo.members, signal.SIGSTOP)
        return soon(lambda: [_status(each) for each in living(root)] == [psutil.STATUS_STOPPED], _SIGNAL_WITHIN_S)
    if undo.kind == "drain":
        _signal(root, signal.SIGTERM)  # it is for the node to stop its children
        return soon(lambda: not living(root), _DRAIN_WITHIN_S)
    if undo.kind == "kill":
        _signal(undo.members, signal.SIGKILL)
        return soon(lambda: not living(undo.members), _SIGNAL_WITHIN_S)
    raise _unknown_kind(undo)


def restore(undo: Undo, *, may_be_draining: bool) -> None:
    """Safe to repeat. Raises OSError or psutil.Error where it fails."""
    assert undo.process
    if undo.kind not in KINDS:  # the journal may be another version's
        raise _unknown_kind(undo)
    if undo.kind == "pause":
        _signal(undo.members, signal.SIGCONT)
    elif undo.kind == "drain" and not soon(lambda: not living(undo.members[:1]), _DRAIN_WITHIN_S * may_be_draining):
        raise ChildProcessError("it was told to stop and has yet to, so it can't be started again")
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


def why_not_restartable(process: Process) -> str | None:
    """What would otherwise show only once the node is dead."""
    words = list(map(os.path.expandvars, process.start))
    if unset := re.search(r"\$\{?([A-Z_][A-Z0-9_]*)", " ".join(words)):
        return f"its start command needs ${unset[1]}, which is not set"
    if not shutil.which(words[0]):
        return "the program that its start command names is not found"
    if not all(os.access(path, os.W_OK) for path in (process.pid_file, Path(process.pid_file).parent)):
        return f"{process.pid_file} or its folder can't be written"
    return None
