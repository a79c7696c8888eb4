"""A scenario: who sends what, and when. It names no target, so it serves any."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from firedamp.spec.episode import SHORT_OUTPUT_TOKENS, SHORT_PROMPT_TOKENS, Episode
from firedamp.spec.errors import InputError, suggestion
from firedamp.spec.extras import check_extras
from firedamp.spec.lengths import Length
from firedamp.spec.loading import beside, load, locate
from firedamp.spec.objectives import Drift, Objective
from firedamp.spec.target import ENDPOINTS
from firedamp.spec.units import Count, Name, PositiveSeconds, Rate, Seconds, Share, Weight
from firedamp.spec.workloads import Conversations, Prefixes, Retries, Sessions, Trace

MAX_CONCURRENCY = 100_000
SHORT_PROBE_S = 40.0
_SHORT_PROBE_TOKENS = 512

Sharing = Literal["user", "team", "org", "everyone"]
ReuseCondition = Literal["calm", "load", "eviction", "fault", "endpoints", "unsalted"]
ModelName = Annotated[str, Meta(min_length=1)]
Isolation = Literal[
    "response-cache",
    "semantic-cache",
    "stored-responses",
    "request-ids",
    "bystander",
    "page-edges",
    "adapters",
    "images",
    "noisy-neighbour",
]
Temperature = Annotated[float, Meta(ge=0, le=2)]


class Tenant(Struct, frozen=True):
    name: Name
    weight: Weight = 1.0
    team: Name | None = None
    org: Name | None = None
    api_key_env: str | None = None
    api_key_file: str | None = None
    api_key_command: str | None = None
    model: ModelName | None = None  # it stands above the scenario's mix
    headers: dict[str, str] = {}
    body: dict[str, Any] = {}
    prompt_tokens: Length | None = None  # these two stand above a phase's
    output_tokens: Length | None = None

    def __post_init__(self) -> None:
        if self.api_key_env and self.api_key_file:
            raise ValueError("give 'api_key_env' or 'api_key_file', not both")
        if self.api_key_command and (self.api_key_env or self.api_key_file):
            raise ValueError("give 'api_key_command' or another source of the key, not both")
        check_extras(self.headers, self.body)

    def goes_by(self, name: str) -> bool:
        return name in (self.name, self.team, self.org)


class Change(Struct, frozen=True, omit_defaults=True):
    """A change of access, made as its phase begins."""

    merge: Annotated[list[Name], Meta(min_length=2)] | None = None  # the groups of these; the first keeps its cache
    leave: Name | None = None
    revoke: Name | None = None

    def __post_init__(self) -> None:
        if [self.merge, self.leave, self.revoke].count(None) != 2:
            raise ValueError("give exactly one of 'merge', 'leave' and 'revoke'")

    def __str__(self) -> str:
        if self.merge:
            return f"{' and '.join(self.merge)} merge"
        return f"{self.leave} leaves its group" if self.leave else f"the key of {self.revoke} is revoked"


class Phase(Struct, frozen=True):
    """A stretch of traffic. It ends at its duration or its count of requests, whichever comes first."""

    name: Name
    duration_s: PositiveSeconds | None = field(default=None, name="duration")
    requests: Count | None = None
    concurrency: Annotated[int, Meta(gt=0, le=MAX_CONCURRENCY)] | None = None
    rate: Rate | None = None
    ramp_to: Rate | None = None
    arrivals: Literal["constant", "poisson"] = "constant"
    burst: Annotated[int, Meta(gt=0, le=MAX_CONCURRENCY)] = 1  # requests that arrive at once; `rate` counts them all
    prompt_tokens: Length | None = None
    output_tokens: Length | None = None
    weights: dict[str, Weight] = {}  # by tenant
    warm_up: bool = False  # objectives don't apply
    change: Change | None = None

    def __post_init__(self) -> None:
        if self.burst > 1 and self.rate is None:
            raise ValueError("'burst' needs 'rate'")
        if self.duration_s is None and self.requests is None:
            raise ValueError("give 'duration' or 'requests'")
        if (self.concurrency is None) == (self.rate is None):
            raise ValueError("give exactly one of 'rate' and 'concurrency'")
        if self.ramp_to is not None and (self.rate is None or self.duration_s is None):
            raise ValueError("'ramp_to' needs 'rate' and 'duration'")
        if self.arrivals == "poisson" and self.rate is None:
            raise ValueError("Poisson arrivals need 'rate'")
        if self.rate == 0 and self.duration_s is None:
            raise ValueError("a rate of 0 needs 'duration'")

    @property
    def settling_s(self) -> float | None:
        """How long a capacity step's warm-up goes on once its sessions' scripted histories have all been read."""
        return self.duration_s / 2 if self.warm_up and self.duration_s else None

    @property
    def mean_rate(self) -> float | None:
        return self.rate if self.rate is None or self.ramp_to is None else (self.rate + self.ramp_to) / 2

    @property
    def is_pause(self) -> bool:
        return self.mean_rate == 0


class Deadline(Struct, frozen=True):
    """How long a request may take. A cold million tokens takes real engines 12 to 400 s, so it grows with length."""

    base_s: PositiveSeconds = field(default=120.0, name="base")
    per_million_prompt_tokens_s: Seconds = field(default=900.0, name="per_million_prompt_tokens")
    per_output_token_s: Seconds = field(default=0.25, name="per_output_token")

    def seconds(self, prompt_tokens: int, output_tokens: int) -> float:
        prefill_s = self.per_million_prompt_tokens_s * prompt_tokens / 1e6
        return self.base_s + prefill_s + self.per_output_token_s * output_tokens

    def for_short_probe(self, prompt_tokens: int, output_tokens: int) -> float | None:
        """Returns a shorter deadline for a short prompt to an idle target, unless the user has stated one."""
        if self != Deadline() or prompt_tokens > _SHORT_PROBE_TOKENS:
            return None
        return replace(self, base_s=SHORT_PROBE_S).seconds(prompt_tokens, output_tokens)


# What is sent ahead of episodes, to show how the target answers when it is left alone.
BASELINE = Phase(
    "baseline",
    requests=8,
    concurrency=1,
    prompt_tokens=str(SHORT_PROMPT_TOKENS),
    output_tokens=str(SHORT_OUTPUT_TOKENS),
)


def separate_tenants(count: int) -> list[Tenant]:
    return [Tenant(f"tenant-{number}") for number in range(1, count + 1)]


class Scenario(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    name: str = ""
    description: str = ""
    tenants: Annotated[list[Tenant], Meta(min_length=1, max_length=1000)] = field(
        default_factory=lambda: separate_tenants(4)
    )
    sharing: Sharing = "org"
    kept_apart: list[Name] = []  # users, teams or organisations that share with nobody outside themselves
    reuse_audit: list[ReuseCondition] = []
    experiments: list[Isolation] = []
    prompt_tokens: Length = "1k"
    output_tokens: Length = "64"
    endpoints: dict[str, Weight] = {}  # by API; with none, all goes to the target's own
    models: dict[str, Weight] = {}  # by name; with none, all goes to the target's own
    stream_share: Share = 1.0
    needle_share: Share = 0.2
    image_share: Share = 0.0
    temperature: Temperature = 0.0
    answers: Literal["known", "echo", "free"] = "known"  # after the ticket: lines that are checked, or text that is not
    open_ended_share: Share = 0.0  # of the workload, which is asked for free writing whatever `answers` says
    corpus: str | None = None  # a file or a folder
    deadline: Deadline = Deadline()
    hazards: list[Literal["flood", "edge-search"]] = []
    public_prefixes: Prefixes | None = None
    shared_documents: Prefixes | None = None  # each group has its own
    conversations: Conversations | None = None
    sessions: Sessions | None = None
    retries: Retries | None = None
    objectives: Annotated[list[Objective], Meta(max_length=100)] = []
    drift: Drift | None = None
    trace: Trace | None = None  # once it has been read, it is described by the one phase
    phases: Annotated[list[Phase], Meta(max_length=500)] = []
    episode: Episode | None = None  # is played after the phases

    def __post_init__(self) -> None:
        if not (self.phases or self.trace or self.episode):
            raise ValueError("'phases' is missing or empty")
        if self.sessions and self.conversations:
            raise ValueError("give 'sessions' or 'conversations', not both")
        tenants = [tenant.name for tenant in self.tenants]
        for what, names in ("tenant", tenants), ("phase", [phase.name for phase in self.phases]):
            for name, times in Counter(names).most_common(1):
                if times > 1:
                    raise ValueError(f"more than one {what} is named {name!r}")
        everyone = [*tenants, *(name for tenant in self.tenants for name in (tenant.team, tenant.org) if name)]
        _check_known("kept_apart", self.kept_apart, everyone)
        _check_known("objectives", [name for objective in self.objectives for name in objective.tenants], tenants)
        for request in self.episode.requests.values() if self.episode else ():
            _check_known("the episode", filter(None, [request.tenant]), tenants)
        for phase in self.phases:
            _check_known(f"the weights of {phase.name}", phase.weights, tenants)
            if change := phase.change:
                _check_known(f"the change of {phase.name}", change.merge or [], everyone)
                _check_known(f"the change of {phase.name}", filter(None, (change.leave, change.revoke)), tenants)
                if change.revoke == tenants[0]:
                    raise ValueError(f"the first tenant's key is used throughout; list {change.revoke} after another")

    @property
    def lasting_tenants(self) -> list[str]:
        """Those whose keys no phase revokes."""
        revoked = {phase.change.revoke for phase in self.phases if phase.change}
        return [tenant.name for tenant in self.tenants if tenant.name not in revoked]

    @property
    def needed_apis(self) -> list[str]:
        requests = self.episode.requests.values() if self.episode else ()
        return [*self.endpoints, *(request.api for request in requests if request.api)]

    @property
    def names_models(self) -> bool:
        return bool(self.models) or any(tenant.model for tenant in self.tenants)

    @property
    def warm_ups(self) -> list[str]:
        return [phase.name for phase in self.phases if phase.warm_up]

    @property
    def main_phase(self) -> int:
        """The largest that sends anything."""
        shares = phase_shares(self.phases)
        return max(range(len(shares)), key=lambda at: (not self.phases[at].is_pause, shares[at]))

    @property
    def duration_s(self) -> float | None:
        """The planned length of the workload, where every phase states one."""
        durations = [phase.duration_s for phase in self.phases]
        return sum(filter(None, durations)) if all(durations) else None


def _check_known(where: str, names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{where}: nobody is named {name!r}; {suggestion(name, dict.fromkeys(known))}")


def phase_shares(phases: list[Phase]) -> list[float]:
    """How much of the workload each phase is: by time where all state one, else by requests, else in equal parts."""
    durations = [phase.duration_s or 0.0 for phase in phases]
    counts = [float(phase.requests or 0) for phase in phases]
    weights = durations if all(durations) else counts if all(counts) else [1.0] * len(phases)
    return [weight / sum(weights) for weight in weights]


def load_scenario(name: str) -> Scenario:
    path = locate(name, "scenarios")
    scenario = load(path, Scenario)
    tenants = [
        replace(tenant, api_key_file=tenant.api_key_file and beside(path, tenant.api_key_file))
        for tenant in scenario.tenants
    ]
    trace = scenario.trace and replace(scenario.trace, file=scenario.trace.file and beside(path, scenario.trace.file))
    for api in scenario.needed_apis:
        if api not in ENDPOINTS:
            key = "endpoints" if api in scenario.endpoints else "episode"
            raise InputError(f"{path}: {key}: {api!r} is not known; {suggestion(api, ENDPOINTS)}")
    if trace and scenario.phases:
        raise InputError(f"{path}: give 'trace' or 'phases', not both")
    if not (trace or scenario.phases):
        scenario = replace(scenario, phases=[BASELINE])
    corpus = scenario.corpus and beside(path, scenario.corpus)
    return replace(scenario, name=scenario.name or path.stem, tenants=tenants, trace=trace, corpus=corpus)
