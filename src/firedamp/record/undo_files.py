"""Keeps the commands of each outstanding undo in a private file beside the journal.

The journal is read by reports and copied to stores, so it holds no command. A file here is written before its fault,
never leaves this machine, and is removed once its undo is done.
"""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from firedamp.record.store import write_whole
from firedamp.spec.errors import InputError
from firedamp.spec.redaction import HIDDEN
from firedamp.spec.target import Commands, Process


class UndoFile(Struct, frozen=True, omit_defaults=True):
    process: Process | None = None
    commands: Commands | None = None


def _path(journal: Path, fault: str, node: str) -> Path:
    return journal.with_name(f".undo-{hashlib.sha256(msgspec.json.encode([fault, node])).hexdigest()[:16]}.json")


def write(journal: Path, fault: str, node: str, process: Process | None, commands: Commands | None) -> None:
    """Stores an undo's commands, and returns once the file would outlast a power cut."""
    path = _path(journal, fault, node)
    data = msgspec.json.encode(UndoFile(process, commands and replace(commands, inject=HIDDEN)))
    if path.exists() and path.read_bytes() == data:
        return
    write_whole(path, data)
    for written in path, path.parent:
        descriptor = os.open(written, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(journal: Path, fault: str, node: str) -> UndoFile:
    path = _path(journal, fault, node)
    try:
        if path.stat().st_uid != os.geteuid():
            raise InputError(f"{path} is another user's, and healing runs the commands in it")
        return msgspec.json.decode(path.read_bytes(), type=UndoFile)
    except OSError as error:
        raise InputError(f"cannot read its commands from {path}: {error.strerror}") from None
    except msgspec.DecodeError:
        raise InputError(f"{path}, which held its commands, is damaged") from None


def remove(journal: Path, fault: str, node: str) -> None:
    with contextlib.suppress(OSError):  # `remove_all` tries again
        _path(journal, fault, node).unlink()


def remove_all(journal: Path) -> None:
    """Removes what a crash left between a file and its line in the journal. No undo may be outstanding."""
    for path in journal.parent.glob(".undo-*.json"):
        path.unlink(missing_ok=True)
