"""The fault journal: a line for each step of each fault, on disk before the step is taken."""

import os
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from firedamp.spec.errors import InputError
from firedamp.spec.target import Process


class Undo(Struct, frozen=True):
    """How to bring one node back, with no help from the run that took it down."""

    node: str
    process: Process
    pid: int
    started_at: float  # with the id, this tells the process from a later one that was given the same id


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    fault: str
    event: Literal["planned", "injecting", "injected", "undone", "undo_failed", "recovered", "not_recovered"]
    at: datetime
    at_s: float  # on the run's clock
    undo: list[Undo] = []
    took_effect: bool | None = None
    detail: str = ""


def append(path: Path, entry: Entry) -> None:
    with path.open("ab") as journal:
        journal.write(msgspec.json.encode(entry) + b"\n")
        journal.flush()
        os.fsync(journal.fileno())


def read(path: Path) -> list[Entry]:
    """A last line without its line end was cut by a crash, before its step was taken."""
    try:
        return [msgspec.json.decode(line, type=Entry) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()]
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
