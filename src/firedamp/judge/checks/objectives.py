"""The scenario's objectives, held against the workload. A share is taken as it was observed, with no allowance.

Where the tester fell behind, a request may be in doubt. An objective that turns on those is neither met nor missed.
"""

from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

import numpy as np

from firedamp.judge.check import Check, Result, Run, Section, register_check
from firedamp.judge.checks.lag import behind
from firedamp.judge.columns import DROPPED, Columns, Mask
from firedamp.judge.latency import times_of, token_counts
from firedamp.judge.missing import MORE_CPU, Missing
from firedamp.judge.objectives import WORDS, answers_for, covered_by, doubt, leak_bound, scope_of, shortfall
from firedamp.judge.stats.buckets import band_of, counts, quantile
from firedamp.record.summary import Finding, ObjectiveResult
from firedamp.spec.objectives import Objective
from firedamp.spec.scenario import Scenario

_MOST_REQUESTS = 100
_IN_MESSAGE = 2
_NEEDS = dict.fromkeys(("first_token", "first_answer", "gap", "longest_gap"), " (it takes useful streams)") | {
    "between_tokens": " (it takes useful streams with usage)",
    "output_tokens_per_s": " (it takes useful answers with usage)",
    "cached_share": " (it takes `cached_tokens` in the usage)",
}


class Key(NamedTuple):
    objective: int
    tenant: str | None
    measure: str


@register_check
class Objectives(Check):
    name = "objectives"
    order = 80
    next_steps: ClassVar = {
        "objective_missed": (
            "Add capacity or lower the load. `firedamp capacity` finds the rate that meets the objectives."
        ),
    }

    def __init__(self) -> None:
        self._met: Counter[tuple[Key, bool | None]] = Counter()
        # For a time: useful answers by step. For the leak rate: substantial answers by band.
        self._spread: dict[Key, Counter[int]] = {}
        self._missed: dict[Key, list[str]] = {}
        self._tokens: Counter[Key] = Counter()  # of useful answers, by their kind; and how many of those have a count

    def merge(self, other: Self) -> None:
        self._met.update(other._met)
        self._tokens.update(other._tokens)
        for key, spread in other._spread.items():
            self._spread.setdefault(key, Counter()).update(spread)
        for key, requests in other._missed.items():
            self._missed[key] = (self._missed.get(key, []) + requests)[:_MOST_REQUESTS]

    def update(self, rows: Columns) -> None:
        useful = rows.among("outcome", "useful")
        for at, objective in enumerate(rows.manifest.scenario.objectives):
            covered = covered_by(rows, objective)
            for tenant in objective.subjects:
                own = covered & rows.among("tenant", tenant) if tenant else covered
                self._note(rows, Key(at, tenant, "useful_share"), own & rows.heard, useful, rows.maybe_our_failure)
                for measure, limit_s in objective.times_s.items():
                    self._note_times(rows, Key(at, tenant, measure), own & useful, limit_s)
                if objective.output_tokens_per_s or objective.cached_share:
                    unknown = (
                        rows.among("outcome", *DROPPED) | behind(rows) | (useful & ~rows.has("server_output_tokens"))
                    )
                    self._tokens[Key(at, tenant, "unknown")] = int((own & unknown).sum())
                    for kind, tokens in token_counts(rows).items():
                        self._tokens[Key(at, tenant, kind)] = int(np.nansum(tokens[own & useful]))
                        self._tokens[Key(at, tenant, f"with {kind}")] = int((own & useful & ~np.isnan(tokens)).sum())
                # A length that the engine refuses gives no answer that could leak.
                owed = own & (rows.answered | (rows.within_limit & ~rows.refused_for_length))
                answers = self._spread[Key(at, tenant, "leak_rate")] = Counter()
                for (band, substantial), n in counts(
                    band_of(rows["prompt_tokens"][owed]), rows.substantial[owed]
                ).items():
                    answers[band] += n * substantial

    def _note_times(self, rows: Columns, key: Key, wanted: Mask, limit_s: float) -> None:
        if key.measure == "gap":
            self._note_gaps(rows, key, wanted, limit_s)
            return
        # A time that the figures leave out still decides, by its range.
        reported_s, least_s = rows.reported_s[key.measure], rows.least_s[key.measure]
        known_s = {key.measure: np.where(np.isnan(reported_s), np.maximum(least_s, 0.0), reported_s)}
        times = times_of(rows, key.measure, wanted, known_s)
        self._spread[key] = times.by_step()
        self._note(rows, key, rows.at(times.rows), rows.most_s[key.measure] <= limit_s, least_s <= limit_s)

    def _note_gaps(self, rows: Columns, key: Key, wanted: Mask, limit_s: float) -> None:
        """A stream's histogram lacks the gaps that the tester blurred. Its longest stands for those."""
        times = times_of(rows, "gap", wanted)
        over = times.seconds > limit_s
        hidden = wanted & ~rows.at(times.rows[over]) & (rows.most_s["longest_gap"] > limit_s)
        surely = hidden & (rows["longest_gap_s"] > limit_s)
        self._spread[key] = times.by_step() + times_of(rows, "longest_gap", surely).by_step()
        counted = {True: times.counts[~over], False: np.append(times.counts[over], surely), None: hidden & ~surely}
        self._met.update({(key, fate): int(each.sum()) for fate, each in counted.items()})
        self._missed[key] = rows.request_ids(rows.at(times.rows[over]) | surely, _MOST_REQUESTS)

    def _token_results(
        self, at: int, objective: Objective, tenant: str | None, over_s: float
    ) -> Iterator[tuple[Key, ObjectiveResult]]:
        for measure, least, kind, whole in (
            ("output_tokens_per_s", objective.output_tokens_per_s, "output", over_s),
            ("cached_share", objective.cached_share, "cached", self._tokens[Key(at, tenant, "prompt")]),
        ):
            if least:
                answers = self._tokens[Key(at, tenant, f"with {kind}")]
                got = self._tokens[Key(at, tenant, kind)] / whole if answers and whole else None
                in_doubt = self._tokens[Key(at, tenant, "unknown")] if kind == "output" else 0
                met = None if got is None or got < least <= got * (1 + in_doubt / answers) else got >= least
                scope = scope_of(objective, tenant)
                yield (
                    Key(at, tenant, measure),
                    ObjectiveResult(scope, measure, least, None, got, answers, met, in_doubt),
                )

    def _note(self, rows: Columns, key: Key, judged: Mask, met: Mask, excused: Mask) -> None:
        missed = judged & ~met & ~excused
        for fate, mask in (True, judged & met), (None, judged & ~met & excused), (False, missed):
            self._met[key, fate] += int(mask.sum())
        self._missed[key] = rows["request_id"][missed][:_MOST_REQUESTS].tolist()

    def results(self, scenario: Scenario, over_s: float = 0.0) -> Iterator[tuple[Key, ObjectiveResult]]:
        for at, objective in enumerate(scenario.objectives):
            for tenant in objective.subjects:
                scope, shares = scope_of(objective, tenant), dict.fromkeys(objective.times_s, objective.met_by)
                shares |= {} if objective.useful_share is None else {"useful_share": objective.useful_share}
                for measure, share in shares.items():
                    key, limit_s = Key(at, tenant, measure), objective.times_s.get(measure)
                    good, in_doubt = self._met[key, True], self._met[key, None]
                    total = good + in_doubt + self._met[key, False]
                    got = (quantile(self._spread[key], share) if limit_s else good / total) if total else None
                    needed = share * total - 1e-9
                    met = None if not total or good < needed <= good + in_doubt else good >= needed
                    limits = limit_s or share, limit_s and share
                    yield key, ObjectiveResult(scope, measure, *limits, got, total, met, in_doubt)
                yield from self._token_results(at, objective, tenant, over_s)
                if limit := objective.leak_rate_under:
                    key = Key(at, tenant, "leak_rate")
                    bands: list[tuple[int | None, int]] = [*sorted(self._spread.get(key, {}).items())]
                    for band, answers in bands or [(None, 0)]:
                        scope, met = scope_of(objective, tenant, band), answers >= answers_for(limit) or None
                        yield key, ObjectiveResult(scope, "leak_rate", limit, None, leak_bound(answers), answers, met)

    def result(self, run: Run) -> Result:
        scenario = run.manifest.scenario
        keyed = list(self.results(scenario, run.totals.phases.overall(scenario).over_s))
        results, has_leaked = [result for _, result in keyed], run.totals.outcomes["forbidden"]
        yield from self._findings(keyed)
        yield Section("objectives", results)
        yield from missing_evidence([each for each in results if not (has_leaked and each.measure == "leak_rate")])

    def _findings(self, results: list[tuple[Key, ObjectiveResult]]) -> list[Finding]:
        missed = {key: result for key, result in results if result.met is False}
        requests = list(dict.fromkeys(request for key in missed for request in self._missed.get(key, ())))
        message = " ".join(map(_miss, list(missed.values())[:_IN_MESSAGE]))
        return [Finding("objective_missed", "fail", len(missed), requests, message)] if missed else []


def _miss(result: ObjectiveResult) -> str:
    return f"For {result.scope}, {shortfall(result)}."


def missing_evidence(results: list[ObjectiveResult]) -> Iterator[Missing]:
    for result in results:
        if result.met is None and result.measure == "leak_rate":
            yield Missing(
                f"A leak rate under {100 * result.limit:g}% takes {answers_for(result.limit):,} substantial answers, "
                f"and there were {result.requests:,} for {result.scope}.",
                "Run for longer; `firedamp plan` predicts the bound.",
            )
        elif result.met is None and result.in_doubt:
            yield Missing(f"The tester {doubt(result)}.", MORE_CPU)
        elif result.met is None:
            yield Missing(
                f"The {WORDS[result.measure]} was never measured for {result.scope}{_NEEDS.get(result.measure, '')}.",
                "Have the scenario send such requests, or drop the objective.",
            )
