"""Refuses, before any load is sent, a fault on pods that couldn't be carried out or undone."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from firedamp.chaos.backends.pods import api, cluster_journal, processes, replicas, scaling
from firedamp.chaos.nodes import can
from firedamp.chaos.schedule import FaultGroup
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Fault
from firedamp.spec.pods import Kubernetes, Place, Pods, Workload
from firedamp.spec.target import Node, Target


class Right(NamedTuple):
    verb: str
    resource: str
    subresource: str = ""
    group: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {'/'.join(filter(None, (self.resource, self.subresource)))} {self.name}".strip()


class _Decision(Struct):
    allowed: bool


class _Review(Struct):
    status: _Decision


def _require(place: Place, fault: Fault, *rights: Right) -> None:
    def allowed(right: Right) -> bool:
        body = {"spec": {"resourceAttributes": right._asdict() | {"namespace": place.namespace}}}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return api.call(place, "POST", path, _Review, body).status.allowed

    if missing := [str(right) for right in rights if not allowed(right)]:
        raise InputError(
            f"the plan's {fault.kind} of {fault.role} pods needs permission to {', '.join(missing)} in {place}; "
            "the chart grants it when chaos is enabled"
        )


def _faults(target: Target, acts: list[FaultGroup]) -> Iterator[tuple[Kubernetes, Pods, Fault, list[Node]]]:
    """Each once, however often it repeats, with all the replicas that it may come to strike."""
    for fault in {id(scheduled.fault): scheduled.fault for act in acts for scheduled in act.members}.values():
        if target.kubernetes and (pods := target.kubernetes.of(fault.role)):
            yield target.kubernetes, pods, fault, [node for node in target.nodes if can(node, fault)]


def check_plan(target: Target, acts: list[FaultGroup]) -> None:
    """Changes nothing."""
    for cluster, pods, fault, nodes in _faults(target, acts):
        place = cluster.place
        if fault.kind == "scale-down":
            for workload in {scaling.workload_behind(place, pods, node) for node in nodes}:
                _check_scaling(place, pods, fault, workload)
        elif fault.process:
            _require(place, fault, Right("get", "pods", "exec"), Right("create", "pods", "exec"))
        else:
            _require(
                place, fault, Right("delete", "pods") if fault.kind == "kill" else Right("create", "pods", "eviction")
            )
            if bare := next((node for node in nodes if node.replica and not node.replica.controller), None):
                raise InputError(f"the plan may {fault.kind} {bare.name}, which no controller would bring back")


def _check_scaling(place: Place, pods: Pods, fault: Fault, workload: Workload) -> None:
    scale = [Right(verb, workload.resource, "scale", workload.group, workload.name) for verb in ("get", "patch")]
    _require(place, fault, *scale, *(Right(verb, "configmaps", name=place.journal) for verb in ("get", "patch")))
    if not cluster_journal.check_free(place, workload):
        _require(place, fault, Right("create", "configmaps"))
    scaling.size_to_shrink(place, pods, workload, fault.count)


def check_processes(target: Target, acts: list[FaultGroup]) -> None:
    """This runs a shell in the pods, so it waits for consent."""
    for cluster, _, fault, nodes in _faults(target, acts):
        for node in nodes if fault.process else ():
            assert fault.process
            processes.find(cluster.place, replicas.pods_of([node]), fault.process)
