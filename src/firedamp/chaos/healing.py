"""Undoes what a run's journal says is left, once that run is over.

A run holds a lock on its journal for as long as it lives, and the kernel drops that lock however the run dies. The
guardian is a process that waits for the lock and then heals, and `firedamp heal` is the same by hand. Runs with faults
under way are also listed in the user's state folder, so that they can be found after a reboot.
"""

import contextlib
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from firedamp.chaos import nodes
from firedamp.chaos.fault import NodeFaultKind, kinds_of
from firedamp.record import journal, local_journal, undo_files
from firedamp.record.folder import RunFolder
from firedamp.record.folder_lock import StillRunning, lock
from firedamp.record.s3 import Address
from firedamp.record.store import Location, describe_os_error, explained, state_folder
from firedamp.spec.errors import InputError, StartError
from firedamp.spec.plugin_loader import Plugin, loaded

_BUSY_FOR_S = 5.0


class Healed(NamedTuple):
    fault: str
    node: str
    failure: str | None


class UnreadableRun(NamedTuple):
    """A listed run whose undos could not even be tried."""

    failure: str


def _listing(path: Path) -> Path:
    return _listings() / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]


def _listings() -> Path:
    return state_folder() / "unhealed"


def heal_runs(folder: Location | None) -> Sequence[Healed | UnreadableRun]:
    """Heals that run, or else every listed one that is over."""
    if isinstance(folder, Address):
        return _heal_copies(folder)
    if folder:
        return heal(folder / journal.FILE_NAME)
    return [step for link in sorted(_listings().glob("*")) for step in _heal_listed(link)]


def _heal_listed(link: Path) -> Sequence[Healed | UnreadableRun]:
    """Heals a listed run. Its trouble must not keep another's nodes down, nor pass for nothing being left."""
    try:
        if link.exists():
            return heal(link.resolve(), wait_s=0)
        why = f"{link.readlink().parent} has gone; if it was moved, heal it by its new name"
    except StillRunning:
        return []
    except (InputError, OSError) as error:
        why = describe_os_error(error) if isinstance(error, OSError) else str(error)
    # A guardian may have healed it meanwhile.
    return [UnreadableRun(f"{why}. To forget that run, delete {link}")] if link.is_symlink() else []


def _heal_copies(folder: Address) -> list[Healed]:
    """Heals a run in an object store, from this machine's copies first, since the store may be down."""
    if healed := [step for copy in local_journal.all_of(folder) for step in heal(copy)]:
        return healed
    copy = RunFolder(folder).journal
    with explained("cannot read"):
        local_journal.check_no_foreign_undo(folder, local_journal.merged(folder, copy), copy)
    return []


def heal(path: Path, *, wait_s: float = _BUSY_FOR_S) -> list[Healed]:
    """Runs a journal's outstanding undos. It is safe to repeat, since each that is done is journalled."""
    if not path.is_file():
        raise InputError(f"{path.parent} is not a run folder: it has no {path.name}")
    with locked(path, wait_s):
        left = journal.outstanding(journal.read(path))
        if left and path.stat().st_uid != os.geteuid():
            raise InputError(f"{path} is another user's, and healing runs the commands in it; heal it as that user")
        healed = []
        for fault, undo in reversed(left):
            try:
                failure = nodes.restore(journal.with_commands(path, fault, undo), run_is_over=True)
            except InputError as error:
                failure = nodes.with_advice(str(error), undo)
            with contextlib.suppress(OSError):  # a full disk must not keep the other nodes down
                event: journal.Event = "undo_failed" if failure else "undone"
                journal.append(path, fault, event, node=undo.node, detail=failure or "")
            healed.append(Healed(fault, undo.node, failure))
        if not any(step.failure for step in healed):
            with contextlib.suppress(OSError):
                _listing(path).unlink()
        with contextlib.suppress(OSError):
            if not journal.outstanding(journal.read(path)):
                undo_files.remove_all(path)
        with contextlib.suppress(OSError):  # a report made here reads the copy too, and the next heal tries again
            local_journal.upload(path)
        return healed


@contextlib.contextmanager
def locked(path: Path, wait_s: float = _BUSY_FOR_S) -> Iterator[None]:
    with path.open("rb") as held:
        lock(held.fileno(), wait_s, local_journal.folder_of(path))
        yield


class GuardianSetup(NamedTuple):
    """What a run sends its guardian through a pipe, so that no file says what code to load."""

    import_path: list[str]
    plugins: list[Plugin]
    registered: list[str]  # the kinds of node fault and the back ends that it must then have


def registered() -> list[str]:
    return [*kinds_of(NodeFaultKind), *nodes.NODE_BACKENDS]


def _start_guardian(path: Path) -> psutil.Process:
    setup = GuardianSetup(list(map(str, sys.path)), loaded(), registered())
    # Started through a shell that exits, so that whatever kills the run's whole tree or group misses it.
    detached = ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "guardian"]
    reply = subprocess.run(
        [*detached, sys.executable, "-m", "firedamp.chaos.guardian", path.resolve()],
        input=msgspec.json.encode(setup),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ).stdout.decode()
    if not reply.isdecimal():
        raise StartError(f"the guardian did not start, so no fault may be injected{reply and f': {reply}'}")
    return psutil.Process(int(reply))


@contextlib.contextmanager
def guarded(path: Path) -> Iterator[None]:
    """Holds the journal's lock, with a guardian waiting for it."""
    with locked(path):
        with contextlib.suppress(OSError):  # a home that is read-only costs only the listing
            _listings().mkdir(mode=0o700, parents=True, exist_ok=True)
            _listing(path).symlink_to(path.resolve())
        guardian = _start_guardian(path)
        yield
        # The run has tried every undo itself, and has told its user of any that failed.
        with contextlib.suppress(psutil.NoSuchProcess):
            guardian.kill()
        if not journal.outstanding(journal.read(path)):
            with contextlib.suppress(OSError):
                _listing(path).unlink()
