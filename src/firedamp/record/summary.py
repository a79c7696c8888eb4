"""`summary.json`: the verdict, and what it is evidence of."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from firedamp.record.hunt import HuntFinding
from firedamp.record.latency import Latency
from firedamp.record.manifest import EDGE_SEARCH, AccuracyCell, Gap, Task

Verdict = Literal["pass", "fail", "inconclusive"]
EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}


class Leak(Struct, frozen=True):
    request: str
    tenant: str
    source_request: str | None  # unknown where only dye showed
    source_tenant: str
    crossed_boundary: bool


class Finding(Struct, frozen=True, omit_defaults=True):
    kind: str
    severity: Literal["fail", "warn"]
    count: int
    requests: list[str]  # the first thousand
    message: str
    leaks: list[Leak] = []
    next_step: str = ""
    replicas: dict[str, int] = {}  # that answered its requests, where the target has several


class Band(Struct, frozen=True):
    """The workload's requests in one band of prompt lengths. Times are of useful answers, from when they were due."""

    name: str
    outcomes: dict[str, int]
    first_token_s: dict[str, float]
    total_s: dict[str, float]
    substantial_answers: int  # proven ones only
    leak_rate_under: float | None


class FaultResult(Struct, frozen=True):
    fault: str
    took_effect: bool
    detail: str
    recovery_s: float | None
    # Outcomes of the scenario's traffic: in the calm before the fault, up to its recovery, and in the calm after.
    before: dict[str, int]
    during: dict[str, int]
    after: dict[str, int]
    substantial_answers: int
    leak_rate_under: float | None


class EdgeResult(Struct, frozen=True):
    """What `check` found of the target's real limit."""

    context_tokens: int | None
    longest_proved_tokens: int | None
    shortest_failed_tokens: int | None
    shortest_failed_request: str | None
    what_happened: str | None
    refused_by: str | None
    pools: dict[str, int]
    replicas: int
    miss_chance: float  # of one bad replica, for a fault that shows only streamed or only unstreamed
    needles: dict[str, str]
    advice: list[str]


class ApiEdge(Struct, frozen=True):
    """What `check` found on an API other than the target's own."""

    proved_tokens: int | None  # streamed and not
    beyond_tokens: int | None
    what_happened: str | None  # to prompts of that length


class Throughput(Struct, frozen=True):
    """Useful answers to the workload that met their objectives' times, and nothing else."""

    over_s: float
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float | None
    verified_tokens_per_s: float | None = None  # of output that was checked and right


class PhaseResult(Struct, frozen=True):
    name: str
    change: str | None  # of access, as it began
    outcomes: dict[str, int]
    useful_throughput: Throughput


class ReuseResult(Struct, frozen=True):
    """Each dict is by arm: `cross`, `cold` and `control`."""

    name: str
    condition: str  # in words
    planter: str
    prober: str
    result: Literal["crossed", "suspect", "held", "unobservable", "not run"]
    evidence: list[str]  # `timing`, `cached_tokens`, or both
    trials: dict[str, int]
    timed_hits: dict[str, int]
    counted_hits: dict[str, int]
    median_s: dict[str, float]
    p_value: float  # of so many more hits in `cross` than in `cold`, by timing alone


class Boundary(Struct, frozen=True):
    sharing: str
    kept_apart: list[str]
    groups: int
    groups_by: str
    status: Literal["crossed", "held", "untested", "none"]
    detail: str
    audits: list[ReuseResult]
    held_in: list[str] = []  # the isolation experiments between groups that held


class ObjectiveResult(Struct, frozen=True):
    scope: str  # whose requests, in words
    measure: str  # a time's, or useful_share, cached_share, output_tokens_per_s or leak_rate
    limit: float
    met_by: float | None  # for a time: the share of useful answers that must be within it
    got: float | None  # the time that this share was within, the share or rate, or the bound on the leak rate
    requests: int
    met: bool | None  # None with too little evidence
    in_doubt: int = 0  # of the requests, those that may have missed it only because the tester fell behind


class DriftResult(Struct, frozen=True):
    measure: str  # first_token, total or idle_kv
    node: str | None
    first: float
    last: float
    drifted: bool | None  # None where the tester fell too far behind to tell


class TraceResult(Struct, frozen=True):
    rows: int
    speed: float
    outputs_lengthened: int
    implied_hit_share: float


class Shedding(Struct, frozen=True):
    """The scenario's calm requests within the limits, and how many were honestly turned away, by cause."""

    requests: int = 0
    refusals: dict[str, int] = {}


class Accuracy(Struct, frozen=True):
    """How closely the traffic was what the scenario asked for."""

    prompt_tokens_estimated: bool
    worst_prompt_error: float | None
    mean_output_tokens_asked: float | None
    mean_output_tokens_achieved: float | None
    worst_late_s: float
    rejected_fields: list[str] = []
    reasoning_allowance: int = 0
    replies_cut: int = 0
    prompts_lengthened: int = 0
    retries: int = 0
    counting_probes: int = 0  # with no room for a ticket, so they are unproven
    resent: int = 0  # since a kept connection had gone stale
    cached_share: float | None = None  # of the workload's prompt tokens, by the server's count


class KnownAnswers(Struct, frozen=True):
    """How the answers to tasks compared with what was expected. Those that chose the tasks are left out."""

    tasks: dict[int, Task]  # the hardest that the model did reliably, on prompts of up to so many tokens
    answers: int
    damage: dict[str, int]  # the wrong ones, by what first went wrong
    cells: list[AccuracyCell]
    examples: list[str]  # requests whose answers went wrong, the worst first


class ToolCalls(Struct, frozen=True):
    """How the answers that were to be tool calls compared with what was expected. Trials are left out."""

    answers: int
    damage: dict[str, int]


class SessionFigures(Struct, frozen=True, kw_only=True):
    """Of the workload's sessions, after any warm-up. Times are percentiles."""

    turns: int
    subagent_turns: int
    compactions: int
    interruptions: int
    cached_share: float | None  # of prompt tokens, by the server's count
    allowed_cached_share: float | None  # in a cache that forgets nothing
    warm_first_token_s: dict[str, float]  # of turns that go on from one which was sent
    cold_first_token_s: dict[str, float]
    whole_sessions: int  # that were sent from their first turn to their last
    session_s: dict[str, float]


class OpenEnded(Struct, frozen=True):
    """The workload's useful answers in free writing. Only their ticket, marks and form were verified."""

    answers: int
    output_tokens: int


PartVerdict = Literal["held", "crossed", "failed", "warned", "in doubt", "not exercised", "not run"]


class PartResult(Struct, frozen=True):
    """One part of `check`, or an isolation experiment of a scenario."""

    name: str
    verdict: PartVerdict
    evidence: str
    tests_boundary: bool = False


class ReplicaResult(Struct, frozen=True):
    """The requests that one replica answered, in any role. Times are of the workload's useful answers."""

    name: str
    outcomes: dict[str, int]
    first_token_s: dict[str, float]


class HuntResult(Struct, frozen=True):
    episodes: int
    requests: int  # of those episodes, without replays
    dismissed: int
    situations: dict[str, int]  # how many episodes reached each
    findings: list[HuntFinding]


class Summary(Struct, frozen=True, kw_only=True):
    format: int = 1
    verdict: Verdict
    complete: bool
    load_only: bool = False  # no answer was verified
    outcomes: dict[str, int]
    findings: list[Finding]
    missing_evidence: list[str]  # any entry here makes a run that didn't fail inconclusive
    not_covered: list[str]
    gaps: list[Gap] = []
    not_undone: list[str]  # nodes that a fault has left down
    refusals: dict[str, int]
    shedding: Shedding = Shedding()
    useful_throughput: Throughput
    boundary: Boundary
    objectives: list[ObjectiveResult]
    drift: list[DriftResult]
    phases: list[PhaseResult]
    trace: TraceResult | None
    bands: list[Band]
    latency: Latency | None = None
    faults: list[FaultResult]
    edge: EdgeResult | None
    api_edges: dict[str, ApiEdge] = {}
    known_answers: KnownAnswers | None = None
    tool_calls: ToolCalls | None = None
    parts: list[PartResult] = []
    replicas: list[ReplicaResult] = []
    sessions: SessionFigures | None = None
    open_ended: OpenEnded | None = None
    hunt: HuntResult | None = None
    prompt_tokens_sent: int
    accuracy: Accuracy
    needles_asked: int
    needles_found: int
    longest_useful_prompt_tokens: int
    url: str
    model: str | None
    scenario: str
    plan: str | None
    seed: int
    started_at: datetime
    ended_at: datetime | None
    crashed_checks: list[str] = []  # each is among the missing evidence too

    @property
    def is_check(self) -> bool:
        return self.edge is not None or any(part.name == EDGE_SEARCH for part in self.parts)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]
