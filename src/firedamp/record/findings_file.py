"""`findings.kept`: the failing findings that a run has seen, which stand whatever becomes of its rows.

The file is reserved when the run begins, and holds no answer text. For a folder in a store it is reserved in the user's
state folder, and copied to the store whenever that answers. What is kept only grows, so any two copies can be merged.
"""

import contextlib
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from firedamp.record import preallocated
from firedamp.record.store import Location, explained, make_private, state_folder, write_whole
from firedamp.record.summary import Finding
from firedamp.spec.errors import InputError

FILE_NAME = "findings.kept"
# These bounds keep it within its reserved room.
MOST_REQUESTS = 5000
_MOST_EVIDENCE = 100
_MESSAGE_CHARS = 2000


class FailedRequest(Struct, frozen=True, array_like=True):
    """A request with a failing finding, whose row was not known to be stored."""

    request: str
    outcome: str
    kinds: tuple[str, ...]
    band: int | None  # of a request of the workload
    new_tokens: int  # with the next, what a later floor is held against
    first_token_s: float | None
    count: int = 1  # beyond MOST_REQUESTS, one stands for all that are like it


class SavedFindings(Struct, frozen=True):
    findings: list[Finding] = []  # one of each kind
    unstored: list[FailedRequest] = []

    def merged(self, other: "SavedFindings") -> "SavedFindings":
        """The union of the two. Whatever both hold is counted once."""
        findings: dict[str, Finding] = {}
        for found in *self.findings, *other.findings:
            known = findings.get(found.kind, found)
            findings[found.kind] = replace(
                known,
                count=max(known.count, found.count),
                requests=list(dict.fromkeys(known.requests + found.requests))[:_MOST_EVIDENCE],
                message=known.message[:_MESSAGE_CHARS],
                leaks=list(dict.fromkeys(known.leaks + found.leaks))[:_MOST_EVIDENCE],
            )
        unstored: dict[str, FailedRequest] = {}
        for failed in *self.unstored, *other.unstored:
            unstored[failed.request] = max(unstored.get(failed.request, failed), failed, key=lambda each: each.count)
        return SavedFindings(list(findings.values()), list(unstored.values()))


class _Stored(Struct, frozen=True):
    nonce: str  # tells this run's file from one that another left in the folder
    kept: SavedFindings


def _bounded(unstored: list[FailedRequest]) -> list[FailedRequest]:
    alike: dict[object, FailedRequest] = {}
    for failed in unstored[MOST_REQUESTS:]:
        first = alike.get(key := (failed.outcome, failed.kinds, failed.band), replace(failed, count=0))
        alike[key] = replace(first, count=first.count + failed.count)
    return [*unstored[:MOST_REQUESTS], *alike.values()]


class FindingsFile:
    def __init__(self, folder: Location, nonce: str) -> None:
        self._nonce = nonce
        self._in_folder = folder / FILE_NAME
        if isinstance(folder, Path):
            self._local = folder / FILE_NAME
        else:
            name = hashlib.sha256(f"{folder.key} {nonce}".encode()).hexdigest()[:32]
            self._local = state_folder().absolute() / "findings" / f"{name}.kept"
        self.is_in_store = self._local != self._in_folder

    def read(self) -> SavedFindings:
        """Returns the saved findings. A folder without the file has none."""
        with explained("cannot read"):
            return self._read(dict.fromkeys([self._local, self._in_folder]))

    def read_local(self) -> SavedFindings:
        """Returns what this machine holds, without asking the store."""
        return self._read([self._local])

    def _read(self, paths: Iterable[Location]) -> SavedFindings:
        copies: list[_Stored] = []
        for path in paths:
            try:
                slots = preallocated.whole_slots(path.read_bytes())
                copies += [msgspec.json.decode(slot, type=_Stored) for slot in slots]
            except FileNotFoundError:
                continue
            except msgspec.DecodeError as error:
                raise InputError(f"{path} is damaged: {error}") from None
            if not slots:
                raise InputError(f"{path} is damaged, and may have held a failing finding")
        return functools.reduce(
            SavedFindings.merged, (copy.kept for copy in copies if copy.nonce == self._nonce), SavedFindings()
        )

    def _encoded(self, kept: SavedFindings) -> bytes:
        return msgspec.json.encode(_Stored(self._nonce, replace(kept, unstored=_bounded(kept.unstored))))

    def reserve(self) -> SavedFindings:
        """Takes room on this machine, and returns what the run has kept before."""
        kept = self.read()
        if self.is_in_store:
            make_private(self._local.parent)
        preallocated.create(self._local, self._encoded(kept))
        return kept

    def write(self, kept: SavedFindings) -> None:
        """Rewrites the reserved file. It needs neither free room nor the store."""
        preallocated.rewrite(self._local, self._encoded(kept))

    def send_to_store(self) -> None:
        """Gives the store whatever only this machine has."""
        if self.is_in_store and (local := self.read_local()).findings:
            stored = self._read([self._in_folder])
            if (kept := stored.merged(local)) != stored:
                write_whole(self._in_folder, preallocated.encode(self._encoded(kept)))

    def release(self) -> None:
        """Gives up the room at a run's end, unless the file is the only copy of a finding."""
        with contextlib.suppress(OSError, InputError):
            self.send_to_store()
            if self.is_in_store or not self.read().findings:
                self._local.unlink(missing_ok=True)
