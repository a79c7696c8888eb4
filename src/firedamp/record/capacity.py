"""The result of a capacity search, as `capacity.json` holds it."""

from typing import Literal

from msgspec import Struct

from firedamp.record.latency import Figures
from firedamp.record.summary import EXIT_STATUS, Boundary, Finding, KnownAnswers, SessionFigures, Throughput, Verdict
from firedamp.spec.command_options import Search, Unit, load_words
from firedamp.spec.objectives import Objective

FORMAT = 1

# `missed` is the target's doing and `tester` ours; `failed` has a failing finding; `unclear` is evidence of nothing.
Fate = Literal["met", "missed", "tester", "failed", "unclear"]


class Cause(Struct, frozen=True):
    kind: str  # backlog, refusals, an objective's measure, a finding's kind, tester, fault or evidence
    detail: str


class CurvePoint(Struct, frozen=True):
    """Of the output tokens of useful answers. The last two need the target's `gpus`."""

    user_tokens_per_s: float  # the median
    tokens_per_s: float
    gpu_tokens_per_s: float | None
    cost_per_million_tokens: float | None


class Step(Struct, frozen=True, kw_only=True):
    """One point of the curve. Its figures leave the warm-up out, and times count from when a request was due."""

    folder: str
    rate: float
    unit: Unit = "requests/s"
    fate: Fate
    causes: list[Cause] = []  # why it was not met
    stopped_early: bool = False
    outcomes: dict[str, int] = {}
    useful_throughput: Throughput = Throughput(0.0, 0.0, 0.0, None)
    first_token_s: dict[str, float] = {}
    between_tokens_s: dict[str, float] = {}
    total_s: dict[str, float] = {}
    backlog_growth: float = 0.0  # as a share of the arrivals
    late_s: float = 0.0  # within which the tester sent nine requests in ten
    output_share: float | None = None  # of the tokens asked for
    sessions: SessionFigures | None = None
    latency: Figures | None = None
    point: CurvePoint | None = None

    @property
    def times_s(self) -> dict[str, dict[str, float]]:
        usual = {"first_token": self.first_token_s, "between_tokens": self.between_tokens_s, "total": self.total_s}
        return usual | (self.latency.times_s if self.latency else {})

    @property
    def load(self) -> str:
        return load_words(self.rate, self.unit)


class SearchHistory(Struct, frozen=True, kw_only=True):
    """What the search did. With the steps' folders, it is all that is needed to judge it again."""

    search: Search
    steps: list[str] = []
    stopped_early: list[str] = []
    left_out: list[str] = []  # what the scenario asks for, and a search doesn't do
    stopped: str | None = "it never ended"


class Capacity(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    verdict: Verdict
    complete: bool
    # The interval, in arrivals a second: the highest rate that was met, and the lowest that the target missed.
    met_rate: float | None
    missed_rate: float | None
    sessions_sustained: int | None = None  # for a scenario with sessions, whose numbers those two then are
    gave_way: list[Cause]  # at the lowest rate that was not met
    tester_limited: bool
    curve: list[Step]  # in the order of the search
    objectives: list[Objective]
    boundary: Boundary
    outcomes: dict[str, int]  # over all steps and roles
    known_answers: KnownAnswers | None = None  # likewise; each step has its own examples
    findings: list[Finding]  # other than those of deliberate overload
    missing_evidence: list[str]
    not_covered: list[str]
    not_undone: dict[str, list[str]]  # by step
    url: str
    model: str | None
    scenario: str
    plan: str | None
    seed: int
    load_only: bool = False  # no answer was verified
    course: SearchHistory

    @property
    def held(self) -> Step | None:
        """The step behind `met_rate`."""
        return next((step for step in self.curve if step.fate == "met" and step.rate == self.met_rate), None)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]
