"""What `firedamp compare` concludes, apart from how it is shown."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from firedamp.record.capacity import Step
from firedamp.record.latency import Latency
from firedamp.record.summary import EXIT_STATUS, Boundary, KnownAnswers, Verdict


def build_name(labels: Mapping[str, str], folder: str) -> str:
    return ", ".join(f"{name}={value}" for name, value in labels.items()) or folder


class Estimate(Struct, frozen=True):
    """A figure and its interval. An end that the evidence doesn't bound is None."""

    value: float
    low: float | None = None
    high: float | None = None


class Entry(Struct, frozen=True, kw_only=True):
    """One run or capacity search."""

    name: str
    kind: Literal["run", "search"]
    verdict: Verdict
    why: list[str] = []  # the failing findings, or else the missing evidence
    model: str | None = None
    boundary: Boundary
    workload: dict[str, str] = {}  # entries are ranked only where these are equal
    outcomes: dict[str, int] = {}
    figures: dict[str, Estimate] = {}
    sections: dict[str, list[float]] = {}  # a run's figures in each tenth of it, where it has enough answers
    known_answers: KnownAnswers | None = None
    curve: list[Step] = []  # a search's
    rank: int | None = None  # those with no clear difference share one
    labels: dict[str, str] = {}
    load_only: bool = False
    latency: Latency | None = None  # a search's is of the highest step that was met
    held: Step | None = None  # a search's highest step that was met

    @property
    def build(self) -> str:
        return build_name(self.labels, self.name)


class Contrast(Struct, frozen=True, kw_only=True):
    """`entry` against `against`, which are positions among the entries. A change is a share of the latter's figure.

    One of the two is the baseline. For `isolation`, `entry` is the one with the narrower scope.
    """

    entry: int
    against: int
    relation: Literal["like", "isolation", "unlike"]
    differs: list[str] = []
    changes: dict[str, Estimate] = {}  # none where either failed, or the workloads differ


class Gate(Struct, frozen=True):
    max_regression: float
    verdict: Verdict
    reasons: list[str]


class Comparison(Struct, frozen=True, kw_only=True):
    format: int = 1
    entries: list[Entry]
    contrasts: list[Contrast]
    gate: Gate | None = None

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.gate.verdict] if self.gate else 0
