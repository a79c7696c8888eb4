"""What a run shows of itself while it goes on. Every key comes from a small set, so that labels are bounded."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from firedamp.judge.check import forbidding
from firedamp.judge.checks.lag import behind
from firedamp.judge.columns import Columns, Floats, Mask
from firedamp.judge.floor import withdrawable
from firedamp.judge.latency import groups_of, times_of, token_counts
from firedamp.judge.stats.buckets import BAND_EDGES, band_of, counts
from firedamp.record.latency import MEASURES
from firedamp.spec.scenario import Scenario

LiveCounts = Counter[tuple[str | int, ...]]

MOST_TENANTS = 20
OTHER_TENANTS = "(others)"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
BUCKETS: dict[str, tuple[float, ...]] = {
    "first_token": _SECONDS,
    "first_answer": _SECONDS,
    "between_tokens": (0.001, 0.0025, 0.005, *_SECONDS[:7]),
    "gap": (0.001, 0.0025, 0.005, *_SECONDS[:11]),
    "longest_gap": _SECONDS[:12],
    "total": _SECONDS,
    "floor_margin": (0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 25),
    "lateness": (0.001, 0.005, *_SECONDS[:10]),
}


def tenant_labels(scenario: Scenario) -> dict[str, str]:
    return {
        tenant.name: tenant.name if at < MOST_TENANTS else OTHER_TENANTS for at, tenant in enumerate(scenario.tenants)
    }


def unconfirmed(rows: Columns) -> Mask:
    """Forbidden for `too_fast` alone, by a floor that the run will calibrate again before it ends."""
    if not (provisional := withdrawable(rows.manifest)):
        return rows.nothing
    proved = rows.nothing.copy()
    for kind in forbidding() - provisional:
        proved |= rows.failed(kind)
    return rows.among("outcome", "forbidden") & ~proved


class LiveTally:
    """Counts that only grow, by a metric's name and then its labels."""

    def __init__(self) -> None:
        self.counts: LiveCounts = Counter()

    def count_settled(self, rows: Columns) -> None:
        """A counter can't be taken back, so rows whose judgement may yet change wait for the run's end."""
        waiting = unconfirmed(rows)
        self.counts["unconfirmed",] += int(waiting.sum())
        self.count(Columns(rows.rows.filter(~waiting), rows.manifest) if waiting.any() else rows)

    def count(self, rows: Columns) -> None:
        if not len(rows.rows):
            return
        table, workload, bands = rows.rows, rows.among("role", "workload"), band_of(rows["prompt_tokens"])
        self.counts.update({("requests", *key): n for key, n in counts(table["role"], table["outcome"]).items()})
        refused = table["refusal"].filter(rows.among("outcome", "refused"))
        self.counts.update({("refusals", *key): n for key, n in counts(refused).items()})
        for kind, severity, found in rows.findings():
            self.counts["findings", kind, severity] += int(found.sum())
        finished = workload & rows.has("finish_reason") & ~rows.has("refusal")
        self.counts["answers", "returned"] += int((finished & rows["own_code"]).sum())
        self.counts["answers", "missed"] += int((finished & ~rows["own_code"]).sum())
        labels = tenant_labels(rows.manifest.scenario)
        for (tenant, outcome), n in counts(table["tenant"].filter(workload), table["outcome"].filter(workload)).items():
            self.counts["tenant_requests", labels.get(tenant, OTHER_TENANTS), outcome] += n
        named = rows.has("replica")
        for (replica, outcome), n in counts(table["replica"].filter(named), table["outcome"].filter(named)).items():
            self.counts["replica_requests", replica, outcome] += n
        good = workload & rows["on_time"]
        self.counts["useful_requests",] += int(good.sum())
        self.counts["useful_tokens", "prompt"] += int(rows["prompt_tokens"][good].sum())
        self.counts["useful_tokens", "output"] += int(np.nansum(rows["server_output_tokens"][good]))
        self.counts["useful_tokens", "verified"] += int(np.nansum(rows["verified_tokens"][good]))
        graded = table["damage"].filter(workload & rows.has("asked_in") & rows.has("verified_tokens"))
        self.counts.update({("known_answers", *key): n for key, n in counts(graded.fill_null("none")).items()})
        missed = rows.among("outcome", "unproven") & ~rows.has("damage") & ~rows.among("ending", "deadline")
        self.counts["missed_tickets",] += int(missed.sum())
        self.counts["behind",] += int(behind(rows).sum())
        self.counts["sent_tokens",] += int(rows["prompt_tokens"][rows.has("sent_at")].sum())
        self._count_latency(rows, workload & rows.among("outcome", "useful"))
        for measure, values in {
            "floor_margin": np.where(rows.answered, rows["first_token_s"] / rows["floor_s"], np.nan),
            "lateness": np.where(workload & rows.has("sent_at"), rows["late_s"], np.nan),
        }.items():
            seen = np.isfinite(values)
            self._observe(measure, range(len(BAND_EDGES) + 1), bands[seen], values[seen], np.ones(seen.sum()))

    def _count_latency(self, rows: Columns, useful: Mask) -> None:
        """A band's number keys its histogram. The groups of the other breakdowns are keyed as `BREAKDOWN=NAME`."""
        tokens = {kind: int(np.nansum(each[useful])) for kind, each in token_counts(rows).items()}
        self.counts["answered_tokens", "output"] += tokens["output"]
        self.counts["answered_tokens", "cached"] += tokens["cached"]
        if rows.has("server_cached_tokens").any():
            self.counts["answered_tokens", "computed"] += max(0, tokens["prompt"] - tokens["cached"])
        tenants, keys, places = tenant_labels(rows.manifest.scenario), list[str | int](), []
        for breakdown, names, of_rows in groups_of(rows):
            places.append(np.where(of_rows < 0, -1, of_rows + len(keys)))
            names = [tenants.get(name, OTHER_TENANTS) for name in names] if breakdown == "tenant" else names
            keys += range(len(names)) if breakdown == "length" else (f"{breakdown}={name}" for name in names)
        for measure in MEASURES:
            at, seconds, weights = times_of(rows, measure, useful)
            known = (groups := np.concatenate([of_rows[at] for of_rows in places])) >= 0
            each = len(places)
            self._observe(measure, keys, groups[known], np.tile(seconds, each)[known], np.tile(weights, each)[known])

    def _observe(
        self, measure: str, keys: Sequence[str | int], groups: NDArray[np.int64], values: Floats, weights: ArrayLike
    ) -> None:
        buckets = len(BUCKETS[measure]) + 1
        cells = np.bincount(groups * buckets + np.searchsorted(BUCKETS[measure], values), weights)
        for cell in np.flatnonzero(cells).tolist():
            self.counts[measure, keys[cell // buckets], cell % buckets] += int(cells[cell])
        for group, total in enumerate(np.bincount(groups, values * np.asarray(weights)).tolist()):
            if total:
                self.counts[measure, keys[group], "micros"] += round(1e6 * total)
