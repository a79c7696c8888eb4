"""Finds a target's replicas by their selectors. Pods come and go, so whoever needs them now asks again."""

import os
import socket
from collections.abc import Iterable, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from firedamp.chaos.backends.pods import api
from firedamp.chaos.backends.pods.api import ClusterError, Metadata, Owner
from firedamp.spec.plan import Plan
from firedamp.spec.pods import IN_CLUSTER, ClusterNamespace, Pod, Pods, Replica, Workload
from firedamp.spec.target import Node, Target

OURS = "firedamp/tester"  # the label of the tester's own pods
_LWS_GROUP = "leaderworkerset.sigs.k8s.io/group-key"


class _Named(Struct):
    name: str


class _Spec(Struct, rename="camel"):
    containers: list[_Named]
    termination_grace_period_seconds: int = 30


class _Condition(Struct):
    type: str
    status: str


class ContainerStatus(Struct, rename="camel"):
    name: str
    image_id: str = field(default="", name="imageID")
    restart_count: int = 0
    state: dict[str, object] = {}


class _Status(Struct, rename="camel"):
    phase: str = ""
    pod_ip: str | None = field(default=None, name="podIP")
    conditions: list[_Condition] = []
    container_statuses: list[ContainerStatus] = []


class ListedPod(Struct):
    """A pod as the API gives it."""

    metadata: Metadata
    spec: _Spec
    status: _Status

    @property
    def ours(self) -> bool:
        is_this_pod = "KUBERNETES_SERVICE_HOST" in os.environ and self.metadata.name == socket.gethostname()
        return is_this_pod or OURS in self.metadata.labels

    @property
    def living(self) -> bool:
        return not self.metadata.deletion_timestamp and self.status.phase not in ("Succeeded", "Failed")


class _List(Struct):
    items: list[ListedPod]


def matching(place: ClusterNamespace, selector: str) -> list[ListedPod]:
    """Lists the living pods that match, ours among them."""
    try:
        found = api.call(place, "GET", api.path(place, "pods"), _List, labelSelector=selector).items
    except ClusterError as error:
        raise ClusterError(f"cannot list the pods of {selector!r}: {error}", error.status) from None
    return sorted((pod for pod in found if pod.living), key=lambda pod: pod.metadata.name)


def still_there(place: ClusterNamespace, pod: Pod) -> ListedPod | None:
    """Finds that very pod by its UID, though it may be terminating."""
    named = api.call(place, "GET", api.path(place, "pods"), _List, fieldSelector=f"metadata.name={pod.name}").items
    return next((found for found in named if found.metadata.uid == pod.uid), None)


def workload_of(owner: Owner) -> Workload:
    return Workload(owner.api_version, f"{owner.kind.lower()}s", owner.name)


def of_role(target: Target, pods: Pods, selectors: Iterable[str] = ()) -> list[Node]:
    """Lists a role's replicas, Ready or not. One with fewer pods than the largest has lost one, so is not Ready."""
    assert target.kubernetes
    place = target.kubernetes.place
    groups: dict[str, list[ListedPod]] = {}
    for pod in (pod for pod in matching(place, pods.selector) if not pod.ours):
        if pods.replica_label and pods.replica_label not in pod.metadata.labels:
            raise ClusterError(f"the pod {pod.metadata.name} lacks the replica_label {pods.replica_label}")
        groups.setdefault(pod.metadata.labels.get(pods.replica_label or _LWS_GROUP, pod.metadata.uid), []).append(pod)
    at_first = [len(node.replica.pods) for node in target.nodes if node.replica and node.role == pods.role]
    size = max([*at_first, *map(len, groups.values())], default=0)
    chosen = {text: {pod.metadata.uid for pod in matching(place, f"{pods.selector},{text}")} for text in selectors}
    found = []
    for group in groups.values():
        owners = [pod.metadata.controller for pod in group]
        replica = Replica(
            pods=[_pod(pod, pods) for pod in group],
            ready=len(group) == size and all(_Condition("Ready", "True") in pod.status.conditions for pod in group),
            controller=workload_of(owners[0]) if owners[0] and all(owners) else None,
            selected_by=[text for text, uids in chosen.items() if any(pod.metadata.uid in uids for pod in group)],
        )
        found.append(Node(replica.pods[0].name, pods.role, replica.pods[0].url, replica=replica))
    return found


def _pod(pod: ListedPod, pods: Pods) -> Pod:
    address, default = pod.status.pod_ip, pod.metadata.annotations.get("kubectl.kubernetes.io/default-container")
    host = f"[{address}]" if address and ":" in address else address
    return Pod(
        name=pod.metadata.name,
        uid=pod.metadata.uid,
        url=f"http://{host}:{pods.port}" if host and pods.port else None,
        container=pods.container or default or pod.spec.containers[0].name,
        images=[container.image_id for container in pod.status.container_statuses if container.image_id],
        grace_s=pod.spec.termination_grace_period_seconds,
    )


def pods_of(nodes: Iterable[Node]) -> list[Pod]:
    return [pod for node in nodes if node.replica for pod in node.replica.pods]


def ready(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.replica and node.replica.ready]


def with_replicas(target: Target, plan: Plan | None) -> Target:
    """Adds a node to the target for each Ready replica. Raises for a selector that matches nothing, or too much."""
    if not (cluster := target.kubernetes):
        return target
    if cluster.context != IN_CLUSTER:  # whoever heals later may have another environment
        cluster = replace(cluster, kubeconfig=cluster.kubeconfig or os.environ.get("KUBECONFIG"))
    target = replace(target, kubernetes=cluster, nodes=target.stated_nodes)
    found: list[Node] = []
    for pods in cluster.pods:
        faults = [fault for fault in (plan.faults if plan else []) if fault.role == pods.role]
        if not (nodes := of_role(target, pods, {fault.selector for fault in faults if fault.selector})):
            but = " but Firedamp's own" if matching(cluster.place, pods.selector) else ""
            raise ClusterError(f"the {pods.role} selector {pods.selector!r} matches no pod{but} in {cluster}")
        if twice := sorted({pod.name for pod in pods_of(nodes)} & {pod.name for pod in pods_of(found)}):
            raise ClusterError(f"the {pods.role} selector {pods.selector!r} also matches {twice[0]}, of another role")
        found += nodes
    return replace(target, nodes=[*target.nodes, *ready(found)])


def current(target: Target) -> list[Node]:
    """Lists the stated nodes and the replicas that are Ready now. A cluster that doesn't answer gives none."""
    roles = target.kubernetes.pods if target.kubernetes else []
    try:
        return [*target.stated_nodes, *(node for pods in roles for node in ready(of_role(target, pods)))]
    except ClusterError:
        return target.stated_nodes


def images(nodes: Sequence[Node], known: dict[str, list[str]]) -> dict[str, list[str]]:
    """Adds the nodes' container images to those that are known, by role."""
    found = dict(known)
    for node in nodes:
        if seen := {image for pod in pods_of([node]) for image in pod.images}:
            found[node.role] = sorted(seen.union(found.get(node.role, ())))
    return found
