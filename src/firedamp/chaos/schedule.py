"""Lays a plan out for one scenario and target: when each fault is due, and on which nodes.

A *group* is a fault together with those that declare an overlap with it. Groups run one after another, each waiting
for the target to recover from the last. All of this is arithmetic on the manifest, so consent can show it beforehand.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from firedamp.chaos import nodes
from firedamp.chaos.fault import FaultKind, NodeFaultKind, ScheduledFault, kind_named
from firedamp.record.manifest import Manifest
from firedamp.spec import units
from firedamp.spec.errors import InputError, suggestion
from firedamp.spec.plan import Fault
from firedamp.spec.scenario import Scenario, phase_shares
from firedamp.spec.target import Node, Target
from firedamp.traffic.draws import draws, shuffled

MAX_REPEATS = 10_000


class Due(NamedTuple):
    """A fault's time: when so much of the workload is done, and so many seconds of that phase have passed."""

    share: float
    phase: int = 0
    seconds: float = 0.0


class FaultGroup(NamedTuple):
    due: Due
    members: list[ScheduledFault]


def fault_groups(manifest: Manifest) -> list[FaultGroup]:
    """Lays the plan out, or raises InputError if it doesn't fit the scenario, the nodes or its own blast radius."""
    groups: list[list[Fault]] = []
    for fault in manifest.plan.faults if manifest.plan else []:
        if not fault.overlap:
            groups.append([])
        groups[-1].append(fault)
    timed = [(due, group) for at, group in enumerate(groups) for due in _due_times(group[0], manifest, at)]
    if not any(due.seconds for due, _ in timed):  # seconds and shares can't be compared, so the plan's order stands
        timed.sort(key=lambda pair: pair[0].share)
    numbers = itertools.count(1)
    return [FaultGroup(due, choose_nodes(group, manifest, numbers)) for due, group in timed]


def _phase_of(fault: Fault, scenario: Scenario) -> tuple[int, float, float]:
    """Returns the phase from which the fault's times count, and the span of the workload that it may fall in."""
    if not fault.phase:
        return 0, 0.0, 1.0
    names, shares = [phase.name for phase in scenario.phases], phase_shares(scenario.phases)
    if fault.phase not in names:
        raise InputError(
            f"the plan names the phase {fault.phase!r}, which the scenario lacks; {suggestion(fault.phase, names)}"
        )
    at = names.index(fault.phase)
    return at, sum(shares[:at]), shares[at]


def _due_times(fault: Fault, manifest: Manifest, position: int) -> Iterator[Due]:
    duration_s = manifest.scenario.duration_s
    phase, start, span = _phase_of(fault, manifest.scenario)

    def as_share(text: str) -> float | None:
        value, is_share = units.moment(text)
        return value * span if is_share or not value else value / duration_s if duration_s else None

    offset = as_share(fault.at)
    if offset is not None and offset > span:
        raise InputError(
            f"the plan's {fault.kind} at {fault.at} falls after the end of {fault.phase or 'the scenario'}"
        )
    if not fault.every:
        yield Due(start, phase, units.moment(fault.at).value) if offset is None else Due(start + offset, phase)
        return
    mean_gap = as_share(fault.every)
    if offset is None or mean_gap is None:
        raise InputError(
            f"the plan repeats {fault.kind} by the clock, which needs a scenario with a duration; give --duration"
        )
    if span / mean_gap > MAX_REPEATS:
        raise InputError(f"the plan repeats {fault.kind} more than {MAX_REPEATS:,} times")
    gaps = (mean_gap * (0.5 + draw) for draw in draws(manifest.seed, "faults", position))
    offsets = list(
        itertools.takewhile(lambda reached: reached < span, (offset + gap for gap in itertools.accumulate(gaps)))
    )
    if not offsets:
        raise InputError(f"the plan repeats {fault.kind} every {fault.every}, and the first falls after the end")
    yield from (Due(start + reached, phase) for reached in offsets)


def choose_nodes(faults: list[Fault], manifest: Manifest, numbers: Iterator[int]) -> list[ScheduledFault]:
    assert manifest.plan
    members: list[ScheduledFault] = []
    taken: list[Node] = []
    for fault in faults:
        name = "-".join(filter(None, (fault.kind, fault.role, str(next(numbers)))))
        able = [node for node in manifest.target.nodes if node not in taken and nodes.can_inject(node, fault)]
        if fault.on_nodes and len(able) < fault.count:
            raise InputError(_too_few(fault, len(able), manifest.target))
        count = len(able) if fault.selector else fault.count
        members.append(ScheduledFault(name, fault, shuffled(able, draws(manifest.seed, "nodes", name))[:count]))
        taken += members[-1].nodes
    for at, fault in enumerate(faults):
        kind_named(fault.kind, FaultKind).check_overlap(fault, faults[:at])
    radius = manifest.plan.blast_radius
    if len(taken) > (radius.max_nodes or len(taken)):
        raise InputError(
            f"the plan takes {len(taken)} nodes down at once, and its blast_radius allows {radius.max_nodes}"
        )
    for role, down in Counter(node.role for node in taken).items():
        if (left := sum(node.role == role for node in manifest.target.nodes) - down) < radius.leave_standing:
            raise InputError(
                f"the plan would leave {left} {role} node(s) standing, and its blast_radius asks for "
                f"{radius.leave_standing}; lower leave_standing there if you mean it"
            )
    return members


def _too_few(fault: Fault, able: int, target: Target) -> str:
    kind = kind_named(fault.kind, NodeFaultKind)
    wish = f"the plan would {fault.kind} {fault.count} {fault.role} node(s)"
    if not (pods := target.kubernetes and target.kubernetes.of(fault.role)):
        if kind.needs_pods(fault):
            return f"{wish} as only pods can be: give their selector under 'kubernetes' in a target file"
        return (
            f"{wish}, and the target gives a way for {able}: list them in a target file, under 'kubernetes', "
            "or under 'nodes' each with a 'process' or with 'commands'"
        )
    if kind.why_not_on_pods:
        return f"{wish}, and {kind.why_not_on_pods}"
    return f"{wish}, and {','.join(filter(None, (pods.selector, fault.selector)))!r} matches {able} Ready replica(s)"
