"""A target's nodes on Kubernetes: the selectors that its file gives, and the replicas that they are found to match."""

from typing import Annotated

from msgspec import Meta, Struct

from firedamp.spec.roles import Role

IN_CLUSTER = "in-cluster"
DEFAULT_JOURNAL = "firedamp-journal"

Text = Annotated[str, Meta(min_length=1)]
ObjectName = Annotated[str, Meta(pattern=r"^[a-z0-9][-a-z0-9.]*\Z")]
# An empty selector would match every pod.
Selector = Annotated[str, Meta(pattern=r"\w")]


class Workload(Struct, frozen=True):
    """A Kubernetes object that has a `scale` subresource."""

    api_version: Annotated[str, Meta(pattern=r"^[a-z0-9][-a-z0-9.]*/v[a-z0-9]+\Z")]
    resource: ObjectName
    name: ObjectName

    def __str__(self) -> str:
        return f"{self.resource}/{self.name}"

    @property
    def group(self) -> str:
        return self.api_version.partition("/")[0]


class Pods(Struct, frozen=True, omit_defaults=True):
    role: Role
    selector: Selector
    port: Annotated[int, Meta(gt=0, lt=65536)] | None = None
    replica_label: Text | None = None  # pods that have the same value for it are one replica
    container: Text | None = None
    workload: Workload | None = None


class ClusterNamespace(Struct, frozen=True, omit_defaults=True):
    """A namespace of a cluster. Neither has a default: whichever happens to be current may be production."""

    context: Text
    namespace: ObjectName
    kubeconfig: str | None = None
    journal: ObjectName = DEFAULT_JOURNAL

    def __str__(self) -> str:
        return f"namespace {self.namespace} of context {self.context}"


class Kubernetes(ClusterNamespace, frozen=True, kw_only=True):
    pods: Annotated[list[Pods], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if len({pods.role for pods in self.pods}) < len(self.pods):
            raise ValueError("two entries of 'pods' have the same role; one selector can match both, with 'in (a, b)'")

    @property
    def place(self) -> ClusterNamespace:
        return ClusterNamespace(self.context, self.namespace, self.kubeconfig, self.journal)

    def of(self, role: str | None) -> Pods | None:
        return next((pods for pods in self.pods if pods.role == role), None)


class Pod(Struct, frozen=True):
    name: str
    uid: str
    url: str | None
    container: str  # in which a named process is looked for
    images: list[str]  # each container's, with its digest
    grace_s: int


class Replica(Struct, frozen=True):
    pods: list[Pod]  # by name, which puts a leader first
    ready: bool
    controller: Workload | None  # of the first pod; none if any pod lacks one
    selected_by: list[str] = []  # those selectors of the plan that match one of its pods
