"""The working copy of a journal whose run folder is in a store.

A store has neither locks nor appends, and an undo must be saved while it is down. So the journal is written in the
user's state folder, and put in the store as it changes. The commands of its undos stay beside the copy. Others may
be able to write to a bucket, so no undo is ever run from there.
"""

import contextlib
import hashlib
import secrets
from pathlib import Path

import msgspec
from msgspec import Struct

from firedamp.record import journal
from firedamp.record.s3 import Address
from firedamp.record.store import make_private, remove_tree, state_folder, write_whole
from firedamp.spec.errors import InputError

_ORIGIN = "origin.json"


class _Origin(Struct):
    address: str
    nonce: str
    owner: str  # tells this copy from one on another machine


class _Nonce(Struct):
    nonce: str


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _home(folder: Address) -> Path:
    return state_folder().absolute() / "journals" / _digest(str(folder.key))


def path_of(folder: Address, nonce: str) -> Path:
    """Returns a copy's path. It goes by nonce too, since a folder may be deleted and its address used again."""
    return _home(folder) / _digest(nonce) / journal.FILE_NAME


def all_of(folder: Address) -> list[Path]:
    return sorted(_home(folder).glob(f"*/{journal.FILE_NAME}"))


def _origin(copy: Path) -> _Origin | None:
    origin = copy.with_name(_ORIGIN)
    if origin.exists() and origin.resolve().is_relative_to((state_folder() / "journals").resolve()):
        return msgspec.json.decode(origin.read_bytes(), type=_Origin)
    return None


def folder_of(path: Path) -> str:
    """The name by which the user knows the run of this journal, whether it is a copy or not."""
    return origin.address if (origin := _origin(path)) else str(path.parent)


def begin(folder: Address, nonce: str) -> str:
    """Makes the copy if there is none, and returns its owner."""
    copy = path_of(folder, nonce)
    make_private(copy.parent)
    copy.touch(mode=0o600)
    known = _origin(copy)
    origin = _Origin(str(folder.absolute()), nonce, known.owner if known else secrets.token_hex(16))
    write_whole(copy.with_name(_ORIGIN), msgspec.json.encode(origin))
    return origin.owner


def drop_if_healed(copy: Path) -> None:
    """Deletes a copy that has no undo left. The store must have all of it by then."""
    if not journal.outstanding(journal.read(copy)):
        remove_tree(copy.parent)
        with contextlib.suppress(OSError):
            copy.parent.parent.rmdir()


def merged(folder: Address, copy: Path) -> bytes:
    """The store's lines, and those that have not reached it."""
    lines = (folder / journal.FILE_NAME).read_bytes().split(b"\n")[:-1]
    lines += copy.read_bytes().split(b"\n")[:-1] if copy.exists() else []
    return b"".join(line + b"\n" for line in dict.fromkeys(lines))


def upload(copy: Path) -> None:
    """Puts an ended run's journal in its store, unless it is no copy or its run has left that address."""
    if origin := _origin(copy):
        folder = Address.parse(origin.address)
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            if msgspec.json.decode((folder / "run.json").read_bytes(), type=_Nonce).nonce == origin.nonce:
                write_whole(folder / journal.FILE_NAME, merged(folder, copy))


def catch_up(folder: Address, copy: Path) -> None:
    """Makes the copy and the store's journal equal, for a run that is resumed, perhaps on another machine."""
    lines = merged(folder, copy)
    check_no_foreign_undo(folder, lines, copy)
    if lines != copy.read_bytes():
        write_whole(copy, lines)
    write_whole(folder / journal.FILE_NAME, lines)


def check_no_foreign_undo(folder: Address, lines: bytes, copy: Path) -> None:
    ours = journal.outstanding(journal.read(copy)) if copy.exists() else []
    for fault, undo in journal.outstanding(journal.parse(lines, folder / journal.FILE_NAME)):
        if (fault, undo) not in ours:
            raise InputError(
                f"{undo.node} may still be down after {fault}, and no undo is run from a store; "
                f"run `firedamp heal` on {undo.host}, as the user who made the run"
            )
