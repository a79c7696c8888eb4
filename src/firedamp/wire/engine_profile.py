"""The seam for what is known of one engine or gateway. Each is a profile that registers itself, in `engines/`.

A reply seldom says who wrote it, so all profiles' wordings and gauges are tried on every target.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from prometheus_client.samples import Sample

from firedamp.spec.registry import Registry

Cause = Literal[
    "length",
    "body_size",
    "rate_limit",
    "credentials",
    "content_filter",
    "overload",
    "gateway_timeout",
    "abort",
    "server",
    "transport",
    "request",
]
Refuser = Literal["engine", "gateway"]
Strain = Literal["preemption", "eviction", "queue"]


class Stated(NamedTuple):
    """What a server says of itself on one page."""

    version: str | None = None
    context_tokens: int | None = None
    pool_tokens: int | None = None
    auto_truncate: bool = False
    single_server: bool = False  # it does its own prefill and decode


class Hook(NamedTuple):
    path: str
    query: str = ""
    body: dict[str, bool] | None = None
    key_check_path: str | None = None  # a GET that changes nothing, and needs the same key


BASE_MODEL = "(base)"  # among adapters' names


class Address(NamedTuple):
    """What makes a request go to one replica."""

    headers: Mapping[str, str] = {}
    body: Mapping[str, object] = {}


@dataclass(frozen=True)
class EngineProfile:
    """Wordings and names of gauges are regular expressions. Wordings are sought in an error in lower case."""

    name: str

    refuser: Refuser | None = None  # who has refused, if its words are seen; none if they don't tell
    refusals: Mapping[Cause, str] = field(default_factory=dict)
    other_words: str | None = None  # its own too, but they name no cause
    pool_full_words: str | None = None  # of an error that shows the KV pool to be full
    invents_counts: bool = False  # where an engine sends no `usage`, and nothing in the reply shows that it did

    owner: str | None = None  # its `owned_by` in /v1/models
    context_field: tuple[str, ...] | None = None  # of a model's entry there
    info_paths: tuple[str, ...] = ()
    info_within_s: float | None = None  # if those pages may be slow under load
    read_info: Callable[[object], Stated | None] = lambda page: None  # none if the page is not its own

    metrics_path: str = "/metrics"
    kv_use_gauges: str | None = None  # from 0 to 1
    request_gauges: str | None = None  # which add up to the requests that it holds
    strain_metrics: Mapping[Strain, str] = field(default_factory=dict)  # which rise when that happens
    limit_gauges: str | None = None
    read_limits: Callable[[Sequence[Sample], str], Stated | None] = lambda gauges, model: None
    pool_holds_context: bool = False  # it won't start otherwise, so a smaller figure is not the whole pool

    hooks: Mapping[str, Hook] = field(default_factory=dict)  # by the kind of fault

    replica_header: str | None = None
    read_replica: Callable[[str], str | None] = lambda value: value
    asking_replica: Mapping[str, object] = field(default_factory=dict)  # fields without which no reply names one
    address: Callable[[str], Address] | None = None  # of a replica, by the name that it was read as
    cache_hit_header: tuple[str, str] | None = None  # that a replayed response has, with a pattern for its value
    id_header: str | None = None  # beside X-Request-Id: these give it the client's id for a request
    id_field: str | None = None

    choose_adapter: Callable[[str, str], dict[str, object]] = lambda base, adapter: {"model": adapter}
    adapters_path: str | None = None  # where it lists them, if not among its models
    read_adapters: Callable[[object], dict[str, dict[str, object]]] = lambda page: {}  # the fields that choose each


_PROFILES: Registry[EngineProfile] = Registry("engine", "firedamp.wire.engines")


def register_engine(profile: EngineProfile) -> None:
    _PROFILES.add(profile.name, profile)


def profiles() -> list[EngineProfile]:
    return [_PROFILES[name] for name in sorted(_PROFILES)]


def profile_named(name: str | None) -> EngineProfile | None:
    return _PROFILES.get(name or "")


def owned_by(owner: object) -> EngineProfile | None:
    return next((profile for profile in profiles() if profile.owner and profile.owner == owner), None)
