"""The journal's copy in the cluster: a ConfigMap with an entry for each workload that is scaled down.

Beside each entry is a heartbeat, which its run keeps changing. A guardian that sees one stand still takes the run for
dead, so no two clocks are compared. Entries hold numbers, never commands: whoever can write one can make a guardian do
no more than scale a workload up.
"""

import contextlib
import secrets
import shlex
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct

from firedamp.chaos.backends.pods import api
from firedamp.chaos.backends.pods.api import ClusterError, Metadata, Object
from firedamp.record.journal import ScaledWorkload
from firedamp.spec.pods import ClusterNamespace, Workload

_CLOSED = "closed"
_RETRY_AFTER_S = (0, 0, 0, 0)


class JournalledScale(NamedTuple):
    scale: ScaledWorkload
    heartbeat: str


class _ConfigMap(Struct):
    metadata: Metadata
    data: dict[str, str] = {}

    def entries(self) -> Iterator[JournalledScale]:
        for key, value in self.data.items():
            with contextlib.suppress(msgspec.DecodeError):  # another key, or a damaged entry, must not hide the rest
                scale = msgspec.json.decode(value, type=ScaledWorkload)
                undo, heartbeat = _keys(scale.workload)
                if key == undo:
                    yield JournalledScale(scale, self.data.get(heartbeat, ""))

    def has(self, scale: ScaledWorkload) -> bool:
        return any(entry.scale.by == scale.by for entry in self.entries())


def _path(place: ClusterNamespace) -> str:
    return api.path(place, f"configmaps/{place.journal}")


def _keys(workload: Workload) -> tuple[str, str]:
    return f"undo.{workload.resource}.{workload.name}", f"beat.{workload.resource}.{workload.name}"


def entries(place: ClusterNamespace) -> list[JournalledScale]:
    found = api.read(place, _path(place), _ConfigMap)
    return list(found.entries()) if found else []


def is_removed(place: ClusterNamespace, scale: ScaledWorkload) -> bool:
    """Whether somebody has removed the fault's entry. A journal that is gone or unreadable is no sign of that."""
    try:
        found = api.read(place, _path(place), _ConfigMap)
    except ClusterError:
        return False
    return found is not None and not found.has(scale)


def check_free(place: ClusterNamespace, workload: Workload) -> Metadata | None:
    """Raises unless the workload may be scaled down. Returns the journal's metadata, if there is a journal."""
    if not (found := api.read(place, _path(place), _ConfigMap)):
        return None
    if _CLOSED in found.data:
        raise ClusterError(f"the journal {place.journal} is closed, as its guardian is going; delete that ConfigMap")
    if _keys(workload)[0] in found.data:
        command = shlex.join(["firedamp", "guardian", "--once", *api.flags(place), f"--journal={place.journal}"])
        raise ClusterError(
            f"{workload} is scaled down already, by another run; if that is dead, `{command}` restores it"
        )
    return found.metadata


def add(place: ClusterNamespace, scale: ScaledWorkload) -> None:
    undo, heartbeat = _keys(scale.workload)
    data = {undo: msgspec.json.encode(scale).decode(), heartbeat: secrets.token_hex(4)}

    def write() -> None:
        if found := check_free(place, scale.workload):
            _patch(place, found, data)
        else:
            _create(place, data)

    api.retried(write, _RETRY_AFTER_S)


def _create(place: ClusterNamespace, data: object) -> None:
    api.call(place, "POST", api.path(place, "configmaps"), Object, {"metadata": {"name": place.journal}, "data": data})


def _patch(place: ClusterNamespace, seen: Metadata, data: object) -> None:
    """Changes the journal, or fails with 409 if it has changed since it was seen."""
    body = {"metadata": {"resourceVersion": seen.resource_version}, "data": data}
    api.call(place, "PATCH", _path(place), Object, body)


def _amend(place: ClusterNamespace, scale: ScaledWorkload, data: object) -> None:
    """Changes the journal if the entry is still this fault's."""

    def write() -> None:
        if (found := api.read(place, _path(place), _ConfigMap)) and found.has(scale):
            _patch(place, found.metadata, data)

    api.retried(write, _RETRY_AFTER_S)


def renew_heartbeat(place: ClusterNamespace, scale: ScaledWorkload) -> None:
    _amend(place, scale, {_keys(scale.workload)[1]: secrets.token_hex(4)})


def remove(place: ClusterNamespace, scale: ScaledWorkload) -> None:
    _amend(place, scale, dict.fromkeys(_keys(scale.workload)))


def close(place: ClusterNamespace) -> bool:
    """Bars every run from scaling anything down. Returns False if there is no journal, and it may not make one."""
    if api.read(place, _path(place), Object):
        api.call(place, "PATCH", _path(place), Object, {"data": {_CLOSED: "true"}})
        return True
    try:
        _create(place, {_CLOSED: "true"})
    except ClusterError as error:
        if error.status == 403:  # as under the chart, whose uninstalling must not fail on that
            return False
        raise
    return True
