"""The fault journal: a line for each step of each fault, on disk before the step is taken."""

import os
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from firedamp.record import undo_files
from firedamp.spec.errors import InputError
from firedamp.spec.pods import ClusterNamespace, Workload
from firedamp.spec.stored_form import holds_hidden, stored_commands, stored_process
from firedamp.spec.target import Commands, Process

FILE_NAME = "faults.jsonl"
_APPENDING = threading.Lock()  # the nodes of one fault are undone in threads


class Identity(Struct, frozen=True):
    """Identifies a process. An id is used again sooner or later, but never with the same start in the same boot."""

    pid: int
    after_boot_s: float
    booted_at: float


class ScaledWorkload(Struct, frozen=True):
    """A workload that is scaled down, from `before` replicas to `down`."""

    workload: Workload
    uid: str
    before: int
    down: int
    by: str  # tells this fault from any other, of any run


class Undo(Struct, frozen=True, omit_defaults=True):
    """How to bring one node back, with no help from the run that took it down. Its commands are in `undo_files`."""

    node: str
    kind: str
    host: str
    folder: str  # where the run was started, and so where commands run
    process: Process | None = None
    members: list[Identity] = []  # the node's process and its descendants; or the shell of the inject command
    commands: Commands | None = None
    place: ClusterNamespace | None = None
    scale: ScaledWorkload | None = None
    backend: str | None = None  # the name of a back end that is loaded, and never a place to load one from
    data: dict[str, str] = {}  # what a plug-in's back end needs. It is stored and shown, so it must hold no secret


Event = Literal[
    "planned", "skipped", "injecting", "injected", "undone", "undo_failed", "ended", "recovered", "not_recovered"
]


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    fault: str
    event: Event
    at: datetime
    at_s: float | None = None  # on the run's clock, which a guardian doesn't have
    node: str | None = None
    undo: list[Undo] = []
    calm_period: int | None = None
    took_effect: bool | None = None
    recovery_s: float | None = None
    requests: list[str] = []
    not_covered: list[str] = []
    detail: str = ""


def outstanding(entries: list[Entry]) -> list[tuple[str, Undo]]:
    """Each fault's undos that are not known to be done."""
    undos: dict[tuple[str, str], Undo] = {}
    latest: dict[tuple[str, str | None], Event] = {}
    for entry in entries:  # a resumed run may inject a fault again that was cut short and undone
        undos |= {(entry.fault, undo.node): undo for undo in entry.undo}
        latest |= {(entry.fault, node): entry.event for node in (entry.node, *(undo.node for undo in entry.undo))}
    return [(fault, undo) for (fault, node), undo in undos.items() if latest[fault, node] != "undone"]


def append(path: Path, fault: str, event: Event, **fields: Any) -> None:
    """Adds a line to the journal. An undo's commands go in a private file, until a line says that it is done."""
    entry = Entry(fault=fault, event=event, at=datetime.now(UTC), **fields)
    for undo in entry.undo:
        if undo.process or undo.commands:
            undo_files.write(path, fault, undo.node, undo.process, undo.commands)
    undos = [replace(u, process=stored_process(u.process), commands=stored_commands(u.commands)) for u in entry.undo]
    _append_line(path, msgspec.json.encode(replace(entry, undo=undos)) + b"\n")
    if event == "undone" and entry.node:
        undo_files.remove(path, fault, entry.node)


def with_commands(path: Path, fault: str, undo: Undo) -> Undo:
    """An outstanding undo of this journal, ready to be run. Raises InputError if its commands can't be read."""
    if not holds_hidden(undo):
        return undo
    private = undo_files.read(path, fault, undo.node)
    return replace(undo, process=private.process, commands=private.commands)


def _append_line(path: Path, line: bytes) -> None:
    try:
        with _APPENDING, path.open("r+b") as journal:
            if journal.seek(0, os.SEEK_END) and os.pread(journal.fileno(), 1, journal.tell() - 1) != b"\n":
                journal.truncate(journal.seek(path.read_bytes().rfind(b"\n") + 1))  # a line that a crash cut short
            journal.write(line)
            journal.flush()
            os.fsync(journal.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def read(path: Path) -> list[Entry]:
    try:
        return parse(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def parse(lines: bytes, source: object) -> list[Entry]:
    """Decodes a journal. A last line without its line end was cut by a crash, before its step was taken."""
    try:
        return [msgspec.json.decode(line, type=Entry) for line in lines.split(b"\n")[:-1] if line.strip()]
    except msgspec.DecodeError as error:
        raise InputError(f"{source} is damaged: {error}") from None
