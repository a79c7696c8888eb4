"""Clears out a watch's old run folders."""

import contextlib

import msgspec

from firedamp.record import store
from firedamp.record.folder import RunFolder
from firedamp.record.store import Location
from firedamp.record.summary import Summary

NAME = "watch"


def _is_clean(path: Location) -> bool:
    findings = msgspec.json.decode(RunFolder(path).summary.read_bytes(), type=Summary).findings
    # A proven answer under the floor says only that our floor was too high, and any service has a rare error.
    return all(finding.severity == "warn" and finding.kind in ("too_fast", "error_rate") for finding in findings)


def prune(parent: Location, keep: int) -> None:
    """Keeps every folder with a finding, and the latest `keep` of the others."""
    ended_ns: dict[Location, int] = {}
    with contextlib.suppress(OSError):  # the next run will tell of a store that stays away
        for path in parent.glob(f"[0-9]*-[0-9]*-{NAME}-????"):
            # One that can't be read is kept: it was never judged, or is not ours.
            with contextlib.suppress(OSError, msgspec.DecodeError):
                if not store.is_link(path) and _is_clean(path):
                    ended_ns[path] = store.modified_ns(path / "run.json")
    for path in sorted(ended_ns, key=ended_ns.__getitem__)[:-keep]:
        with contextlib.suppress(OSError):
            store.remove_tree(path)
