"""The Kubernetes back end."""

from collections.abc import Callable, Iterator

from firedamp.chaos.backends.pods import api, scaling
from firedamp.chaos.backends.pods.pod_fault import OnPods
from firedamp.chaos.backends.pods.replica_tracker import ReplicaTracker
from firedamp.chaos.fault import ScheduledFault, kind_named, kinds_of
from firedamp.chaos.nodes import (
    NodeBackend,
    NodeFault,
    NodeFaultServices,
    backend_for,
    can_inject,
    register_node_backend,
)
from firedamp.chaos.sender import FaultContext
from firedamp.record.journal import Undo
from firedamp.spec.plan import Fault
from firedamp.spec.redaction import shown_url
from firedamp.spec.target import Node, Target


@register_node_backend
class PodsBackend(NodeBackend):
    name = "pods"
    precedence = 10

    def reaches(self, node: Node, kind: str) -> bool:
        return bool(node.replica)

    def can_inject(self, node: Node, fault: Fault) -> bool:
        assert node.replica
        return fault.kind in kinds_of(OnPods) and (not fault.selector or fault.selector in node.replica.selected_by)

    def describe_node(self, node: Node) -> str | None:
        return " + ".join(pod.name for pod in node.replica.pods) if node.replica else None

    def _at_risk(self, faults: list[Fault], target: Target) -> list[Node]:
        """Lists the replicas that these faults may take down, unless a plug-in's back end handles them."""
        return [
            node
            for node in target.nodes
            if any(can_inject(node, fault) and backend_for(node, fault.kind) is self for fault in faults)
        ]

    def describe_reach(self, faults: list[Fault], target: Target) -> Iterator[str]:
        if target.kubernetes and (at_risk := self._at_risk(faults, target)):
            place = target.kubernetes.place
            server = shown_url(api.server(place))
            yield f"In {place} ({server}), it may take down these pods, and any that come to match:"
            yield from (f"  {node.role}: {self.describe_node(node)}" for node in at_risk)

    def check_plan(self, fault: Fault, target: Target) -> None:
        cluster = target.kubernetes
        if cluster and (pods := cluster.of(fault.role)) and (able := self._at_risk([fault], target)):
            kind_named(fault.kind, OnPods).check_pods(fault, cluster.place, pods, able)

    def check_nodes(self, fault: Fault, nodes: list[Node], target: Target) -> None:
        assert target.kubernetes
        kind_named(fault.kind, OnPods).inspect_pods(fault, target.kubernetes.place, self._at_risk([fault], target))

    def fault_factory(self, services: NodeFaultServices) -> Callable[[ScheduledFault, FaultContext], NodeFault]:
        target, cluster = services.manifest.target, services.manifest.target.kubernetes
        pickers = (
            [ReplicaTracker(target, cluster.place, each, services.health) for each in cluster.pods] if cluster else []
        )

        def make(scheduled: ScheduledFault, context: FaultContext) -> NodeFault:
            picker = next(picker for picker in pickers if picker.pods.role == scheduled.fault.role)
            return kind_named(scheduled.fault.kind, OnPods).pod_fault(scheduled, services, picker, context)

        return make

    def restore(self, undo: Undo, *, run_is_over: bool) -> None:
        assert undo.place and undo.scale
        scaling.restore(undo.place, undo.scale)

    def by_hand(self, undo: Undo) -> str:
        assert undo.place and undo.scale
        return scaling.by_hand(undo.place, undo.scale)
