"""Checks, before any load is sent, that the account has the permissions that a fault on pods needs."""

from typing import NamedTuple

from msgspec import Struct

from firedamp.chaos.backends.pods import api
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Fault
from firedamp.spec.pods import ClusterNamespace


class Permission(NamedTuple):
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


def require(place: ClusterNamespace, fault: Fault, *permissions: Permission) -> None:
    def allowed(permission: Permission) -> bool:
        body = {"spec": {"resourceAttributes": permission._asdict() | {"namespace": place.namespace}}}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return api.call(place, "POST", path, _Review, body).status.allowed

    if missing := [str(permission) for permission in permissions if not allowed(permission)]:
        raise InputError(
            f"the plan's {fault.kind} of {fault.role} pods needs permission to {', '.join(missing)} in {place}; "
            "the chart grants it when chaos is enabled"
        )
