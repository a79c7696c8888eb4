"""Scales a workload down and back, through its `scale` subresource."""

import shlex

from msgspec import Struct

from firedamp.chaos.backends.pods import api, cluster_journal, replicas
from firedamp.chaos.backends.pods.api import ClusterError, Metadata, Object
from firedamp.record.journal import ScaledWorkload
from firedamp.spec.pods import IN_CLUSTER, ClusterNamespace, Pods, Workload
from firedamp.spec.target import Node

_RETRY_AFTER_S = (0.2, 1.0, 3.0)


class _Spec(Struct):
    replicas: int = 0


class _Status(Struct):
    selector: str = ""


class Size(Struct):
    metadata: Metadata
    spec: _Spec
    status: _Status


def _path(place: ClusterNamespace, workload: Workload) -> str:
    return api.path(place, str(workload), workload.api_version)


def workload_behind(place: ClusterNamespace, pods: Pods, node: Node) -> Workload:
    if pods.workload:
        return pods.workload
    if pods.replica_label or not (node.replica and not node.replica.pods[1:] and (owner := node.replica.controller)):
        raise ClusterError(f"name the 'workload' of the {pods.role} pods, since {node.name} doesn't show what to scale")
    if owner.resource == "replicasets" and (
        above := api.call(place, "GET", _path(place, owner), Object).metadata.controller
    ):
        return replicas.workload_of(above)
    return owner


def size(place: ClusterNamespace, workload: Workload) -> Size:
    return api.call(place, "GET", f"{_path(place, workload)}/scale", Size)


def size_to_shrink(place: ClusterNamespace, pods: Pods, workload: Workload, count: int) -> Size:
    """Returns the workload's size, or raises unless any of its pods may go, since its controller chooses which."""
    found = size(place, workload)
    if not found.status.selector:
        raise ClusterError(f"{workload} doesn't say which pods are its own")
    allowed = {pod.metadata.uid for pod in replicas.matching(place, pods.selector) if not pod.ours}
    if not (owned := replicas.matching(place, found.status.selector)):
        raise ClusterError(f"{workload} has no pods")
    if outsider := next((pod for pod in owned if pod.metadata.uid not in allowed), None):
        why = "one of Firedamp's own" if outsider.ours else f"not matched by {pods.selector!r}"
        raise ClusterError(f"scaling {workload} down might remove {outsider.metadata.name}, which is {why}")
    if len(owned) > found.spec.replicas:
        raise ClusterError(
            f"{workload} has {len(owned)} pods for {found.spec.replicas} replica(s), as in a rollout, so "
            "scaling it down might remove more than the blast radius allows"
        )
    if found.spec.replicas < count:
        raise ClusterError(f"{workload} has {found.spec.replicas} replica(s), so it can't lose {count}")
    return found


def _resize(place: ClusterNamespace, workload: Workload, seen: Size, count: int) -> None:
    body = {"metadata": {"resourceVersion": seen.metadata.resource_version}, "spec": {"replicas": count}}
    api.call(place, "PATCH", f"{_path(place, workload)}/scale", Object, body)


def shrink(place: ClusterNamespace, scale: ScaledWorkload) -> None:
    def attempt() -> None:
        seen = size(place, scale.workload)
        if (seen.metadata.uid, seen.spec.replicas) != (scale.uid, scale.before):
            raise ClusterError(f"something else changed {scale.workload} at that very moment")
        _resize(place, scale.workload, seen, scale.down)

    cluster_journal.add(place, scale)
    api.retried(attempt, _RETRY_AFTER_S)  # a change of its status is a conflict too


def restore(place: ClusterNamespace, scale: ScaledWorkload) -> bool:
    """Scales the workload back up, and returns whether it had to. Safe to repeat.

    It leaves alone a workload that somebody has since replaced, scaled further down, or restored and shrunk again.
    """
    restored = False

    def attempt() -> None:
        nonlocal restored
        seen = api.read(place, f"{_path(place, scale.workload)}/scale", Size)
        is_down = seen and seen.metadata.uid == scale.uid and scale.down <= seen.spec.replicas < scale.before
        if seen and is_down and not cluster_journal.is_removed(place, scale):
            _resize(place, scale.workload, seen, scale.before)
            restored = True
        cluster_journal.remove(place, scale)

    api.retried(attempt, _RETRY_AFTER_S, status=None)
    return restored


def by_hand(place: ClusterNamespace, scale: ScaledWorkload) -> str:
    where = api.flags(place)[-1:] if place.context == IN_CLUSTER else api.flags(place)
    workload = f"{scale.workload.resource}.{scale.workload.group}/{scale.workload.name}"
    return shlex.join(["kubectl", *where, "scale", workload, f"--replicas={scale.before}"])
