"""Calls to one namespace of one cluster. They block. The client is slow to import, so that waits until it is needed."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from firedamp.spec.errors import InputError
from firedamp.spec.pods import IN_CLUSTER, ClusterNamespace, Pod

T = TypeVar("T")

CONFLICT = 409
_TIMEOUT_S = 10
_RETRIES = 2  # of calls that are safe to repeat


class ClusterError(InputError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Owner(Struct, rename="camel"):
    api_version: str
    kind: str
    name: str
    controller: bool = False


class Metadata(Struct, rename="camel"):
    name: str
    uid: str
    resource_version: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Owner] = []
    deletion_timestamp: str | None = None

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)


class Object(Struct):
    metadata: Metadata


@functools.cache
def _client(place: ClusterNamespace) -> Any:
    from kubernetes import client, config

    class Settings(client.Configuration):
        def get_api_key_with_prefix(self, *arguments: Any, **keywords: Any) -> Any:
            """Drops the line end that kubectl allows after a token. An error about the header would quote it."""
            token = super().get_api_key_with_prefix(*arguments, **keywords)
            return token and " ".join(token.split())

    settings = Settings(retries=_RETRIES)
    try:
        if place.context == IN_CLUSTER:
            config.load_incluster_config(settings)  # type: ignore[no-untyped-call]
        else:
            config.load_kube_config(place.kubeconfig, place.context, settings, persist_config=False)  # type: ignore[no-untyped-call]
    except config.ConfigException as error:
        raise ClusterError(f"cannot use the Kubernetes context {place.context}: {error}") from None
    except Exception as error:  # a parser's words would quote the file, which holds credentials
        where = place.kubeconfig or "~/.kube/config"
        raise ClusterError(f"cannot read {where} as a kubeconfig ({type(error).__name__})") from None
    return client.ApiClient(settings)


def server(place: ClusterNamespace) -> str:
    return str(_client(place).configuration.host)


def flags(place: ClusterNamespace) -> list[str]:
    """Returns the flags that name the place, for kubectl and for `firedamp guardian`."""
    kubeconfig = [f"--kubeconfig={place.kubeconfig}"] if place.kubeconfig else []
    return [*kubeconfig, f"--context={place.context}", f"--namespace={place.namespace}"]


def path(place: ClusterNamespace, resource: str, api_version: str = "v1") -> str:
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}/namespaces/{place.namespace}/{resource}"


def call(place: ClusterNamespace, method: str, path: str, reply: type[T], body: object = None, **query: str) -> T:
    """Calls the API and decodes its reply. A PATCH is a JSON patch if its body is a list, or else a merge patch."""
    patch = "json-patch+json" if isinstance(body, list) else "merge-patch+json"
    headers = {"Accept": "application/json", "Content-Type": f"application/{patch if method == 'PATCH' else 'json'}"}
    api = _client(place)
    try:
        request = api.param_serialize(
            method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
        )
        response = api.call_api(*request, _request_timeout=_TIMEOUT_S)
        data = response.read()
        if response.status < 300:
            return msgspec.json.decode(data, type=reply)
    except Exception as error:  # the client's, urllib3's, or a credential plug-in's
        cause = getattr(error, "reason", None) or error
        raise ClusterError(f"Kubernetes at {server(place)} gave no usable answer: {cause}") from None
    try:
        words = msgspec.json.decode(data, type=_Status).message
    except msgspec.DecodeError:
        words = f"HTTP {response.status}"
    raise ClusterError(f"Kubernetes refused: {words.removesuffix('.')}", response.status)


class _Status(Struct):
    message: str


def retried(action: Callable[[], object], pauses_s: Sequence[float], status: int | None = CONFLICT) -> None:
    """Tries an action again after each pause while it fails with that status, or given None, in any way."""
    for pause_s in *pauses_s, None:
        try:
            action()
            return
        except ClusterError as error:
            if pause_s is None or status not in (None, error.status):
                raise
            time.sleep(pause_s)


def read(place: ClusterNamespace, path: str, reply: type[T]) -> T | None:
    """Reads an object, or returns None if there is none."""
    try:
        return call(place, "GET", path, reply)
    except ClusterError as error:
        if error.status == 404:
            return None
        raise


def run_in(place: ClusterNamespace, pod: Pod, script: str) -> str:
    """Runs a shell script in the pod's container, and returns what it prints."""
    from kubernetes import client, stream

    # A client of its own, since `stream` swaps its transport for the length of the call.
    core = client.CoreV1Api(client.ApiClient(_client(place).configuration))
    try:
        printed = stream.stream(
            core.connect_get_namespaced_pod_exec,
            pod.name,
            place.namespace,
            container=pod.container,
            command=["sh", "-c", script],
            stdout=True,
            stderr=True,
            _request_timeout=_TIMEOUT_S,
        )
    except Exception as error:
        cause = str(getattr(error, "reason", None) or error).partition("-+-+-")[0].strip()
        raise ClusterError(f"cannot run a shell in {pod.name}: {cause}") from None
    return str(printed)
