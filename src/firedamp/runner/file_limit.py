"""Refuses a run that plans more open requests than the limit on open files allows."""

import math

from firedamp.chaos.fault import FaultKind, kind_named
from firedamp.record.manifest import Manifest
from firedamp.spec.errors import InputError
from firedamp.spec.scenario import Phase
from firedamp.wire import open_files

_FILES_TO_START = 64  # that a driver's process has beyond ours: its loop, Ray's connections, and a few probes


def check_file_limit(manifest: Manifest, workers: int, *, in_one_process: bool) -> None:
    """Checks the busiest driver. How far an open loop piles up can't be known, so drivers guard that as they go."""
    phase = max(manifest.scenario.phases, key=_at_once)
    held = _held_by_faults(manifest)  # all by the first driver
    sockets = math.ceil(_at_once(phase) / (1 if in_one_process else workers)) + held
    files, nodes = open_files.raise_limit(), len(manifest.target.nodes)
    room = max(0, open_files.most_sockets(files, nodes) - _FILES_TO_START)
    if sockets <= room:
        return
    knob = "concurrency" if phase.concurrency else "burst"
    causes = [f"a {knob} of {_at_once(phase):,}"]
    if workers > 1 and not in_one_process:
        causes[0] += f" over {workers} workers"
    fixes = [f"lower the {knob}"] if _at_once(phase) > 1 else []
    if held:
        causes.append(f"a fault's burst of {held:,}")
        fixes.append("lower the fault's 'burst'")
    if held < room and (enough := math.ceil(_at_once(phase) / (room - held))) > 1:
        fixes.append(f"give --workers {enough}{' without --ray off' if in_one_process else ''}")
    wanted = 1 << open_files.files_for(sockets + _FILES_TO_START, nodes).bit_length()
    raise InputError(
        f"this run would hold {sockets:,} requests open in one process ({' and '.join(causes)}), and the limit of "
        f"{files:,} open files (ulimit -Hn) leaves room for {room:,}. No prompt was sent. "
        + ", or ".join([f"Raise the limit (ulimit -n {wanted} as root, or a container's nofile)", *fixes])
    )


def _at_once(phase: Phase) -> int:
    planned = phase.concurrency or phase.burst
    return 0 if phase.is_pause else min(planned, phase.requests or planned)


def _held_by_faults(manifest: Manifest) -> int:
    """The most requests that faults hold open together."""
    most = together = 0
    for fault in manifest.plan.faults if manifest.plan else []:
        together = (together if fault.overlap else 0) + kind_named(fault.kind, FaultKind).most_held(fault, manifest)
        most = max(most, together)
    return most
