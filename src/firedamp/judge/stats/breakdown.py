"""Counts a bad outcome by tenant, model, replica, length and time, and finds where it is clearly over a limit.

Many scopes are tested, so they share one budget for false alarms: equally among the four kinds of scope, and equally
among those of one kind.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from firedamp.judge.columns import Columns, Floats, Mask
from firedamp.judge.stats.buckets import counts, value_of
from firedamp.judge.stats.time_slices import Counts, TimeSlices, spans
from firedamp.record.steps import step_of

Key = TypeVar("Key")

MAX_REQUESTS = 1000
_SHORTEST_STRETCH_S = 4.0  # one blip strikes all the requests in flight together, and is no stretch of time
_KINDS_OF_SCOPE = 4
_MOST_TERMS = 50_000


class BadShare(NamedTuple):
    bad: int
    asked: int
    scope: str = ""  # such as " of acme"; empty for all requests

    def __str__(self) -> str:
        return f"{self.bad:,} of {self.asked:,}"


def chance_of_so_many(bad: int, asked: int, share: float) -> float:
    """The probability of this many bad outcomes or more, if each has a probability of `share`."""
    if bad <= share * asked:
        return 1.0
    log_ways = math.lgamma(asked + 1) - math.lgamma(bad + 1) - math.lgamma(asked - bad + 1)
    exactly = math.exp(log_ways + bad * math.log(share) + (asked - bad) * math.log1p(-share))
    more = np.arange(bad, min(asked, bad + _MOST_TERMS))
    return exactly * float(1 + np.cumprod((asked - more) / (more + 1) * share / (1 - share)).sum())


def surprise(bad: NDArray[np.int64], asked: NDArray[np.int64], share: Floats | float) -> Floats:
    """Ranks many samples at once by how unlikely their excess over `share` is. It is 0 for those with no excess."""
    seen = (bad / np.maximum(asked, 1)).clip(1e-12, 1 - 1e-12)
    divergence = seen * np.log(seen / share) + (1 - seen) * np.log((1 - seen) / (1 - share))
    return np.where(seen > share, asked * divergence, 0.0)


class Breakdown:
    """A fold whose size doesn't grow with the number of rows."""

    def __init__(self) -> None:
        self._by_tenant: Counter[tuple[str, bool]] = Counter()  # and by model and replica
        self._by_step: Counter[tuple[int, bool]] = Counter()
        self._by_time = TimeSlices(2)
        self.requests: list[str] = []  # the first bad ones

    def count(self, rows: Columns, asked: Mask, bad: Mask) -> None:
        bad = bad & asked
        self._by_tenant.update(counts(rows.rows["tenant"].filter(asked), bad[asked]))
        if rows.manifest.scenario.names_models:
            self._by_tenant.update(counts(rows.model_names.filter(asked), bad[asked]))
        if (named := asked & rows.has("replica")).any():
            by_replica = counts(rows.rows["replica"].filter(named), bad[named])
            self._by_tenant.update({(f"replica {name}", is_bad): n for (name, is_bad), n in by_replica.items()})
        self._by_step.update(counts(step_of(rows["prompt_tokens"][asked]), bad[asked]))
        self._by_time.add(rows["sent_s"][bad], rows["sent_s"][asked])
        self.requests += rows.request_ids(bad, MAX_REQUESTS)

    def merge(self, other: Self) -> None:
        self._by_tenant.update(other._by_tenant)
        self._by_step.update(other._by_step)
        self._by_time.merge(other._by_time)
        self.requests = (self.requests + other.requests)[:MAX_REQUESTS]

    @property
    def overall(self) -> BadShare:
        return BadShare(sum(count for (_, bad), count in self._by_step.items() if bad), self._by_step.total())

    def longer_than(self, tokens: float) -> BadShare:
        least = int(step_of(tokens))
        longer = [(bad, count) for (step, bad), count in self._by_step.items() if step > least]
        return BadShare(sum(count for bad, count in longer if bad), sum(count for _, count in longer))

    def clearly_over(self, limit: float, false_alarms: float) -> BadShare | None:
        """The scope that shows most surely a share over the limit, if any shows one."""
        if not self.overall.bad:
            return None
        found = []
        for sums, name in self._scopes():
            scores = surprise(sums[:, 0], sums[:, 1], limit)
            bad, asked = sums[at := int(scores.argmax())].tolist()
            if chance_of_so_many(bad, asked, limit) <= false_alarms / _KINDS_OF_SCOPE / len(sums):
                found.append((float(scores[at]), BadShare(bad, asked, name(at))))
        # Among many scopes one looks a little worse than the whole by chance, and would point the wrong way.
        return max(found, key=lambda each: each[0] / (1.25 if each[1].scope else 1))[1] if found else None

    def _scopes(self) -> Iterator[tuple[Counts, Callable[[int], str]]]:
        """For each kind of scope: each scope's bad and asked requests, and what names the scope at a position."""
        yield np.array([self.overall[:2]]), lambda _: ""

        tenants = sorted({tenant for tenant, _ in self._by_tenant})
        yield _table(self._by_tenant, tenants), lambda at: f" of {tenants[at]}"

        steps = sorted({step for step, _ in self._by_step})
        lengths = spans(_table(self._by_step, steps))

        def length(at: int) -> str:
            shortest, longest = value_of(steps[lengths.first[at]] - 1), value_of(steps[lengths.last[at]])
            return f" of {shortest:,.0f} to {longest:,.0f} tokens"

        yield lengths.sums, length

        stretches = self._by_time.stretches(_SHORTEST_STRETCH_S)
        yield stretches.sums, lambda at: f" {self._by_time.name(stretches.first[at], stretches.last[at])}"


def _table(counted: Counter[tuple[Key, bool]], keys: list[Key]) -> Counts:
    return np.array([(counted[key, True], counted[key, True] + counted[key, False]) for key in keys])
