"""Clears out a watch's old run folders."""

import contextlib

import msgspec

from firedamp.record import store
from firedamp.record.folder import RunFolder
from firedamp.record.store import Location
from firedamp.record.summary import Summary

NAME = "watch"


def _is_clean(path: Location) -> bool:
    """One that can't be read is kept: it was never judged, or is not ours."""
    try:
        findings = msgspec.json.decode(RunFolder(path).summary.read_bytes(), type=Summary).findings
    except (OSError, msgspec.DecodeError):
        return False
    # A proven answer under the floor says only that our floor was too high.
    return all((finding.kind, finding.severity) == ("too_fast", "warn") for finding in findings)


def prune(parent: Location, keep: int) -> None:
    """Keeps every folder with a finding, and the latest `keep` of the others."""
    ours = (path for path in parent.glob(f"[0-9]*-[0-9]*-{NAME}-????") if not store.is_link(path))
    for path in sorted(filter(_is_clean, ours), key=lambda path: store.modified_ns(path / "run.json"))[:-keep]:
        with contextlib.suppress(OSError):
            store.remove_tree(path)
