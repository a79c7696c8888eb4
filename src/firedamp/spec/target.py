"""A target: the service under test, and how to reach its nodes. `stored_form` makes the form that is stored."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr, replace

from firedamp.spec.errors import InputError
from firedamp.spec.extras import check_extras
from firedamp.spec.lengths import Limits
from firedamp.spec.loading import beside, load, read_ascii
from firedamp.spec.plan import FAULT_KINDS, one_of
from firedamp.spec.pods import Kubernetes, Replica
from firedamp.spec.redaction import shown_url
from firedamp.spec.registry import Registry
from firedamp.spec.roles import Role
from firedamp.spec.units import Name, PositiveSeconds, Seconds, Tokens, money
from firedamp.spec.urls import base_url, endpoint_in, is_loopback, without_v1_route

Hazard = Annotated[
    str, one_of(lambda: ["flood", "edge-search", "access-change", "long-probe", "request-ids", *FAULT_KINDS])
]

# Holds each `wire.dialect.Dialect`. It is made here, below that layer, since a target file names one.
ENDPOINTS: Registry[Any] = Registry("dialect", "firedamp.wire.dialects")

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----", re.ASCII)


def groups_by(text: str) -> str:
    """Reads how the target is told a request's sharing group: `credential`, `cache_salt` or `header:NAME`."""
    way, colon, header = (part.strip() for part in text.partition(":"))
    way = way.lower().replace("-", "_")
    if way == "header" and header:
        check_extras({header: "$GROUP"}, {})
        return f"header:{header}"
    if colon or way not in ("credential", "cache_salt"):
        raise ValueError(f"{text!r} is not known; give credential, cache_salt, or a header like header:X-Tenant-Id")
    return way


Endpoint = Annotated[str, one_of(lambda: ENDPOINTS)]
Url = Annotated[str, Meta(extra={"read": base_url})]
GroupsBy = Annotated[str, Meta(extra={"read": groups_by})]
Command = Annotated[str, Meta(min_length=1)]
Money = Annotated[float, Meta(ge=0, extra={"read": money})]


class Process(Struct, frozen=True):
    """A node on this machine. `start` runs it in the foreground, with $VARIABLES filled in."""

    pid_file: str
    start: Annotated[list[str], Meta(min_length=1)]


class Commands(Struct, frozen=True):
    """The operator's shell commands for one kind of fault. `verify` exits 0 while the node is up, and only then."""

    inject: Command
    undo: Command
    verify: Command
    timeout_s: PositiveSeconds = field(default=120.0, name="timeout")


class NodeCommands(Struct, frozen=True):
    kill: Commands | None = None
    drain: Commands | None = None
    pause: Commands | None = None


class Node(Struct, frozen=True):
    name: Name
    role: Role
    url: Url | None = None
    health_path: Annotated[str, Meta(pattern=r"^/\S*$")] | None = None  # if not the engine's usual one
    process: Process | None = None
    commands: NodeCommands = NodeCommands()
    replica: Replica | None = None  # of a node that was found on Kubernetes, not written in the file

    def commands_for(self, kind: str) -> Commands | None:
        found: Commands | None = getattr(self.commands, kind, None)
        return found


class Access(Struct, frozen=True):
    """The operator's shell commands for changes of access. docs/files.md lists the variables that they get."""

    revoke: Command | None = None
    restore: Command | None = None  # undoes `revoke`, when the run is over
    regroup: Command | None = None
    grace_s: Seconds = field(default=0.0, name="grace")  # how long a change may take to hold, once its command ends
    timeout_s: PositiveSeconds = field(default=120.0, name="timeout")


class Price(Struct, frozen=True):
    per_million_prompt_tokens: Money = 0.0
    per_million_output_tokens: Money = 0.0


class Gpus(Struct, frozen=True):
    count: Annotated[int, Meta(ge=1)]  # in the whole deployment
    price_per_hour: Money | None = None  # of one


class ModelLimits(Struct, frozen=True):
    context_tokens: Tokens | None = None
    pool_tokens: Tokens | None = None
    floor_tokens_per_s: Tokens | None = None


class Target(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    url: Url
    endpoint: Endpoint | None = None  # filled in from the URL where none is given
    model: str | None = None
    api_key_env: list[str] = []
    api_key_file: list[str] = []
    api_key_command: list[Command] = []
    refresh_keys_every_s: PositiveSeconds | None = field(default=None, name="refresh_keys_every")
    admin_key_env: str | None = None  # for the engine's hooks, where a tenant's key won't do
    requires_key: bool = False
    groups_by: GroupsBy = "credential"
    session_header: str = "X-Session-Id"
    adapters: list[str] = []  # of the model, by the names that choose them, where the target doesn't list them
    replica_header: str | None = None  # of a reply
    pin_header: str | None = None  # of a request, which takes the same names
    access: Access = Access()
    headers: dict[str, str] = {}
    body: dict[str, Any] = {}
    keep_alive: bool = True  # for the workload
    ca_file: str | None = None
    ca_pem: str | None = None  # that file's certificates, since workers share no disk
    context_tokens: Tokens | None = None
    pool_tokens: Tokens | None = None
    floor_tokens_per_s: Tokens | None = None
    models: dict[str, ModelLimits] = {}  # by name, where they differ from those three
    recover_within_s: PositiveSeconds = field(default=900.0, name="recover_within")
    price: Price | None = None
    gpus: Gpus | None = None
    live: bool = False
    allow: list[Hazard] = []
    nodes: list[Node] = []
    kubernetes: Kubernetes | None = None

    def __post_init__(self) -> None:
        if len({node.name for node in self.nodes}) < len(self.nodes):
            raise ValueError("two nodes have the same name")
        for node in self.nodes:
            if bool(node.replica) != bool(self.kubernetes and self.kubernetes.of(node.role)):
                raise ValueError(f"give the {node.role} nodes either under 'nodes' or under 'kubernetes', not both")
        check_extras(self.headers, self.body)
        for header in filter(None, (self.session_header, self.pin_header)):
            check_extras({header: "$VALUE"}, {})
        if named := endpoint_in(self.url):
            if self.endpoint not in (None, named):
                raise ValueError(f"the URL ends in /{named}, but 'endpoint' is {self.endpoint}")
            force_setattr(self, "url", without_v1_route(self.url, named))
            force_setattr(self, "endpoint", named)
        force_setattr(self, "endpoint", self.endpoint or "chat")

    @property
    def shown_url(self) -> str:
        """The URL for messages and records, since its path or query may hold a token."""
        return shown_url(self.url)

    @property
    def dialect(self) -> str:
        return self.endpoint or "chat"

    @property
    def path(self) -> str:
        """Where prompts are posted."""
        return str(ENDPOINTS[self.dialect].path)

    @property
    def group_header(self) -> str | None:
        return self.groups_by.partition(":")[2] or None

    @property
    def stated_nodes(self) -> list[Node]:
        return [node for node in self.nodes if not node.replica]

    @property
    def is_on_loopback(self) -> bool:
        return is_loopback(self.url)

    @property
    def key_count(self) -> int:
        return len(self.api_key_env) + len(self.api_key_file) + len(self.api_key_command)

    @property
    def limits(self) -> Limits:
        return Limits(self.context_tokens, self.pool_tokens)


def load_target(path: Path) -> Target:
    target = load(path, Target)
    nodes = [
        replace(node, process=replace(node.process, pid_file=beside(path, node.process.pid_file)))
        if node.process
        else node
        for node in target.nodes
    ]
    if target.kubernetes and target.kubernetes.kubeconfig:
        target = replace(
            target, kubernetes=replace(target.kubernetes, kubeconfig=beside(path, target.kubernetes.kubeconfig))
        )
    if target.ca_file:
        ca_file = beside(path, target.ca_file)
        target = replace(target, ca_file=ca_file, ca_pem=_certificates(read_ascii(ca_file, "CA"), ca_file))
    elif target.ca_pem:
        target = replace(target, ca_pem=_certificates(target.ca_pem, f"{path}: ca_pem"))
    return replace(target, api_key_file=[beside(path, name) for name in target.api_key_file], nodes=nodes)


def _certificates(text: str, source: str) -> str:
    """Returns only the certificates of a PEM file. It may hold a private key too, and this is stored with the run."""
    pem = "\n".join(_CERTIFICATE.findall(text))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError):
        raise InputError(f"{source} holds no readable certificate in PEM form") from None
    return pem
