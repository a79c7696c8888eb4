"""Useful throughput, for the whole workload and for each phase."""

import itertools
from collections import Counter

import numpy as np

from firedamp.judge.columns import Columns
from firedamp.judge.stats.buckets import counts
from firedamp.record.summary import PhaseResult, Throughput
from firedamp.spec.scenario import Scenario


class PhaseTally:
    def __init__(self) -> None:
        self._outcomes: Counter[tuple[str, str]] = Counter()  # phase, outcome
        self._sums: dict[str, Counter[str]] = {}
        self.spans_s: dict[str, tuple[float, float]] = {}  # from the first send to the last end

    def _add(self, phase: str, sums: Counter[str], first_s: float, last_s: float) -> None:
        self._sums.setdefault(phase, Counter()).update(sums)
        known = self.spans_s.get(phase, (first_s, last_s))
        self.spans_s[phase] = min(known[0], first_s), max(known[1], last_s)

    def merge(self, other: "PhaseTally") -> None:
        self._outcomes.update(other._outcomes)
        for phase, sums in other._sums.items():
            self._add(phase, sums, *other.spans_s[phase])

    def count(self, rows: Columns) -> None:
        workload, names = rows.among("role", "workload"), rows.rows["phase"].fill_null("")
        self._outcomes.update(counts(names.filter(workload), rows.rows["outcome"].filter(workload)))
        ended_s = rows["sent_s"] + np.nan_to_num(rows["total_s"])
        for phase in names.filter(workload).unique().to_pylist():
            here = workload & (rows.among("phase", phase) if phase else ~rows.ordinary)
            good = here & rows["on_time"]
            sums = Counter(
                requests=int(good.sum()),
                prompt_tokens=int(rows["prompt_tokens"][good].sum()),
                output_tokens=int(np.nansum(rows["server_output_tokens"][good])),
                verified_tokens=int(np.nansum(rows["verified_tokens"][good])),
                graded=int((here & rows.has("asked_in")).sum()),
                outputs_counted=int((good & rows.has("server_output_tokens")).sum()),
            )
            self._add(phase, sums, float(rows["sent_s"][here].min()), float(ended_s[here].max()))

    def overall(self, scenario: Scenario) -> Throughput:
        """No objective holds in a warm-up, so its answers would all count, however slow."""
        warm_ups = set(scenario.warm_ups)
        spans_s = {name: span_s for name, span_s in self.spans_s.items() if name not in warm_ups}
        over_s = (
            max(last for _, last in spans_s.values()) - min(first for first, _ in spans_s.values()) if spans_s else 0.0
        )
        # Around a change of access the load stands still, for the operator's command and for the audit.
        counted = [(at, phase.name) for at, phase in enumerate(scenario.phases) if phase.name in spans_s]
        for (first, before), (last, after) in itertools.pairwise(counted):
            if any(phase.change or phase.warm_up for phase in scenario.phases[first : last + 1]):
                over_s -= max(0.0, spans_s[after][0] - spans_s[before][1])
        return _throughput(sum((self._sums[name] for name in spans_s), Counter()), over_s)

    def results(self, scenario: Scenario) -> list[PhaseResult]:
        results = []
        for phase in scenario.phases:
            first_s, last_s = self.spans_s.get(phase.name, (0.0, 0.0))
            outcomes = {outcome: count for (name, outcome), count in self._outcomes.items() if name == phase.name}
            throughput = _throughput(self._sums.get(phase.name, Counter()), last_s - first_s)
            results.append(PhaseResult(phase.name, str(phase.change) if phase.change else None, outcomes, throughput))
        return results


def _throughput(sums: Counter[str], over_s: float) -> Throughput:
    per_s = 1 / over_s if over_s > 0 else 0.0
    output = sums["output_tokens"] * per_s if sums["outputs_counted"] else None
    verified = sums["verified_tokens"] * per_s if sums["graded"] else None
    return Throughput(over_s, sums["requests"] * per_s, sums["prompt_tokens"] * per_s, output, verified)
