"""The process back end: nodes on this machine, known by a pid file and a start command."""

import contextlib
import subprocess
from pathlib import Path

import psutil

from firedamp.record.journal import Undo
from firedamp.spec.target import Process

_CLOCK_SLACK_S = 2.0  # the kernel gives the time of boot, from which start times count, in whole seconds


def find(process: Process) -> psutil.Process | None:
    """The running node. A process that started after the pid file was written has only inherited its id."""
    try:
        pid_file = Path(process.pid_file)
        found = psutil.Process(int(pid_file.read_text()))
        ours = found.create_time() <= pid_file.stat().st_mtime + _CLOCK_SLACK_S
        return found if ours and is_alive(found) else None
    except (OSError, ValueError, psutil.Error):
        return None


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def restore(undo: Undo) -> None:
    if find(undo.process) is None:
        # In a session of its own, so that it outlives this run and its Ctrl-C.
        quiet = subprocess.DEVNULL
        subprocess.Popen(undo.process.start, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
