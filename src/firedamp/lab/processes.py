"""Telling whether a process is still there, when its id alone may have passed to another."""

import fcntl
from pathlib import Path
from typing import IO

import psutil


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def try_lock(path: Path) -> IO[str] | None:
    """A lock that lasts until the file is closed or the process dies; None if another process has it."""
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
