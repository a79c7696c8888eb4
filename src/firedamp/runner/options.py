"""What a caller may choose about a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from firedamp.record.hunt import Hunt
from firedamp.record.manifest import KeepAnswers, Reference
from firedamp.record.store import Location
from firedamp.runner.events import Watcher
from firedamp.spec.overrides import Overrides

Confirm = Callable[[list[str]], bool]


@dataclass(frozen=True, kw_only=True)
class Options:
    scenario: str | None = None
    target: str = "lab"
    chaos: str | None = None
    overrides: Overrides = field(default_factory=Overrides)
    model: str | None = None
    api_key_env: Sequence[str] = ()
    context_tokens: int | None = None
    pool_tokens: int | None = None
    groups_by: str | None = None
    new_connections: bool = False
    gpus: int | None = None
    gpu_price: float | None = None
    live: bool = False
    ray: str = "local"
    workers: int | None = None
    out: Location | None = None
    resume: Location | None = None
    seed: int | None = None
    no_floor: bool = False
    floor_from: Location | None = None
    reference: Reference | None = None
    max_total_tokens: int | None = None
    keep_answers: KeepAnswers | None = None
    audit: bool = False
    replicas: int | None = None
    into_edge: bool = False
    only: Sequence[str] = ()  # of the parts of `check`
    skip: Sequence[str] = ()
    keep_going: bool = False
    within_s: float | None = None
    hunt: Hunt | None = None
    labels: dict[str, str] = field(default_factory=dict)
    metrics: tuple[str, int] | None = None  # where to serve them
    grafana: str | None = None
    strict: bool = False
    load_only: bool = False
    yes: bool = False
    watcher: Watcher = field(default_factory=Watcher)
    confirm: Confirm | None = None  # is shown what will happen, where that needs consent and `yes` is not set
