"""Drain: tells nodes to stop, and lets them finish their work. Pods are evicted."""

from signal import SIGTERM

from firedamp.chaos.backends.pods import removal
from firedamp.chaos.backends.pods.permissions import Permission, require
from firedamp.chaos.backends.pods.pod_fault import OnPods, PodFault, require_controllers
from firedamp.chaos.backends.process import OnProcess, living, send_signal, wait_until
from firedamp.chaos.fault import register_fault
from firedamp.record.journal import Identity
from firedamp.spec.plan import Fault
from firedamp.spec.pods import ClusterNamespace, Pod, Pods
from firedamp.spec.target import Node

_DRAIN_WITHIN_S = 120.0


class _Eviction(PodFault):
    def _remove(self, pods: list[Pod]) -> None:
        removal.evict(self._place, *pods)


@register_fault
class Drain(OnProcess, OnPods):
    name = "drain"
    past_tense = "drained"
    own_keys = ("selector",)
    is_graceful = True
    pod_fault = _Eviction

    def signal(self, members: list[Identity]) -> bool:
        send_signal(members[:1], SIGTERM)  # it is for the node to stop its children
        return wait_until(lambda: not living(members[:1]), _DRAIN_WITHIN_S)

    def release(self, members: list[Identity], *, run_is_over: bool) -> None:
        if not wait_until(lambda: not living(members[:1]), _DRAIN_WITHIN_S if run_is_over else 0):
            raise ChildProcessError("it was told to stop and has yet to, so it can't be started again")

    def check_pods(self, fault: Fault, place: ClusterNamespace, pods: Pods, able: list[Node]) -> None:
        require(place, fault, Permission("create", "pods", "eviction"))
        require_controllers(fault, able)
