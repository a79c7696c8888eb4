"""Undoes what a run's journal says is left, once that run is over.

A run holds a lock on its journal for as long as it lives, and the kernel drops that lock however the run dies. The
guardian is a process that waits for the lock and then heals, and `firedamp heal` is the same by hand. Runs with faults
under way are also listed in the user's state folder, so that they can be found after a reboot.
"""

import contextlib
import fcntl
import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from firedamp.chaos import nodes
from firedamp.record import journal
from firedamp.spec.errors import InputError

_BUSY_FOR_S = 5.0


class Healed(NamedTuple):
    fault: str
    node: str
    failure: str | None


class StillRunning(InputError):
    pass


def _listing(path: Path) -> Path:
    return _listings() / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]


def _listings() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "firedamp" / "unhealed"


def heal_runs(folder: Path | None) -> list[Healed]:
    """That run, or else every listed one that is over."""
    if folder:
        return heal(folder / journal.FILE_NAME)
    healed = []
    for link in sorted(_listings().glob("*")):
        with contextlib.suppress(StillRunning):
            healed += heal(link.resolve(), wait_s=0) if link.exists() else []
    return healed


def heal(path: Path, *, wait_s: float = _BUSY_FOR_S) -> list[Healed]:
    """Safe to repeat: an undo that is done is journalled, and never run again."""
    if not path.is_file():
        raise InputError(f"{path.parent} is not a run folder: it has no {path.name}")
    with locked(path, wait_s):
        left = journal.outstanding(journal.read(path))
        if left and path.stat().st_uid != os.geteuid():
            raise InputError(f"{path} is another user's, and healing runs the commands in it; heal it as that user")
        healed = []
        for fault, undo in reversed(left):
            failure = nodes.restore(undo, run_is_over=True)
            failure = failure and f"{failure}. By hand: {nodes.by_hand(undo)}"
            journal.append(path, fault, "undo_failed" if failure else "undone", node=undo.node, detail=failure or "")
            healed.append(Healed(fault, undo.node, failure))
        if not any(step.failure for step in healed):
            with contextlib.suppress(OSError):
                _listing(path).unlink()
        return healed


@contextlib.contextmanager
def locked(path: Path, wait_s: float = _BUSY_FOR_S) -> Iterator[None]:
    with path.open("rb") as held:
        give_up_at = time.monotonic() + wait_s
        while not _lock(held.fileno()):
            if time.monotonic() >= give_up_at:
                raise StillRunning(f"{path.parent} is still running, or being healed; Ctrl-C makes a run heal and stop")
            time.sleep(0.1)
        yield


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def guarded(path: Path) -> Iterator[None]:
    """Holds the journal's lock, with a guardian waiting for it."""
    with locked(path):
        with contextlib.suppress(OSError):  # a home that is read-only costs only the listing
            _listings().mkdir(mode=0o700, parents=True, exist_ok=True)
            _listing(path).symlink_to(path.resolve())
        # Started through a shell that exits, so that whatever kills the run's whole tree or group misses it.
        with subprocess.Popen(
            ["/bin/sh", "-c", '"$@" &', "guardian", sys.executable, "-m", "firedamp.chaos.guardian", path.resolve()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as shell:
            assert shell.stdout
            pid = shell.stdout.readline()
        if not pid:
            raise InputError("the guardian did not start, so no fault may be injected")
        guardian = psutil.Process(int(pid))
        yield
        # The run has tried every undo itself, and has told its user of any that failed.
        with contextlib.suppress(psutil.NoSuchProcess):
            guardian.kill()
        if not journal.outstanding(journal.read(path)):
            with contextlib.suppress(OSError):
                _listing(path).unlink()
