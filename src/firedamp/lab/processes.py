"""Telling whether a process is still there, when its id alone may have passed to another."""

import fcntl
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from firedamp.lab.settings import LabError, Layout


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_parent(pid: int | None) -> psutil.Process | None:
    try:
        return None if pid is None else psutil.Process(pid)
    except (psutil.NoSuchProcess, ValueError):
        raise LabError(f"--parent: there is no process {pid}") from None


def signal_nodes(layout: Layout, number: int) -> list[psutil.Process]:
    """Signal the lab's nodes, whoever started them, and return those that were there."""
    signalled = []
    for node in layout.nodes:
        # Whoever restarts a node may be half way through writing its pid file.
        with suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(int(layout.pid_file(node).read_text()))
            if process.cmdline()[1:] == layout.start_command(node)[1:]:
                process.send_signal(number)
                signalled.append(process)
    return signalled


def try_lock(path: Path) -> IO[str] | None:
    """A lock that lasts until the file is closed or the process dies; None if another process has it."""
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
