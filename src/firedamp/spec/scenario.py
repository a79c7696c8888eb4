"""A scenario: who sends what, and when. It names no target, so it serves any."""

from collections import Counter
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from firedamp.spec.extras import check_extras
from firedamp.spec.lengths import Length
from firedamp.spec.loading import beside, load, locate
from firedamp.spec.units import Count, Name, PositiveSeconds, Rate, Seconds, Share, Weight

MAX_CONCURRENCY = 100_000

Sharing = Literal["user", "team", "org", "everyone"]
Temperature = Annotated[float, Meta(ge=0, le=2)]


class Tenant(Struct, frozen=True):
    name: Name
    weight: Weight = 1.0
    team: Name | None = None
    org: Name | None = None
    api_key_env: str | None = None
    api_key_file: str | None = None
    api_key_command: str | None = None
    headers: dict[str, str] = {}
    body: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.api_key_env and self.api_key_file:
            raise ValueError("give 'api_key_env' or 'api_key_file', not both")
        if self.api_key_command and (self.api_key_env or self.api_key_file):
            raise ValueError("give 'api_key_command' or another source of the key, not both")
        check_extras(self.headers, self.body)

    def group(self, sharing: Sharing) -> tuple[str | None, ...]:
        """Who may share cached state with this tenant. With no team or organisation named, it is alone in its own."""
        if sharing == "everyone":
            return ()
        if sharing == "org" and self.org:
            return (self.org,)
        if sharing != "user" and self.team:
            return (self.org, self.team)
        return (self.org, self.team, self.name)


class Phase(Struct, frozen=True):
    """A stretch of traffic. It ends at its duration or its count of requests, whichever comes first."""

    name: Name
    duration_s: PositiveSeconds | None = field(default=None, name="duration")
    requests: Count | None = None
    concurrency: Annotated[int, Meta(gt=0, le=MAX_CONCURRENCY)] | None = None
    rate: Rate | None = None
    ramp_to: Rate | None = None
    arrivals: Literal["constant", "poisson"] = "constant"
    prompt_tokens: Length | None = None
    output_tokens: Length | None = None

    def __post_init__(self) -> None:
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
    prompt_tokens: Length = "1k"
    output_tokens: Length = "64"
    stream_share: Share = 1.0
    needle_share: Share = 0.2
    temperature: Temperature = 0.0
    deadline: Deadline = Deadline()
    hazards: list[Literal["flood", "edge-search"]] = []
    phases: Annotated[list[Phase], Meta(min_length=1, max_length=500)]

    def __post_init__(self) -> None:
        for what, names in ("tenant", [t.name for t in self.tenants]), ("phase", [p.name for p in self.phases]):
            name, times = Counter(names).most_common(1)[0]
            if times > 1:
                raise ValueError(f"more than one {what} is named {name!r}")

    @property
    def duration_s(self) -> float | None:
        """The planned length of the workload, where every phase states one."""
        durations = [phase.duration_s for phase in self.phases]
        return sum(filter(None, durations)) if all(durations) else None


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
    return replace(scenario, name=scenario.name or path.stem, tenants=tenants)
