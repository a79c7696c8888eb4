"""Counts what each replica answered, and says which of them a finding's requests came from."""

from collections import Counter, defaultdict
from typing import Self

import numpy as np
from msgspec.structs import replace

from firedamp.judge.check import Check, NotCovered, Result, Run, Section, register_check
from firedamp.judge.columns import Columns
from firedamp.judge.stats.buckets import counts, percentiles_of
from firedamp.record.steps import step_of
from firedamp.record.summary import Finding, ReplicaResult
from firedamp.wire.replicas import direct_nodes

_MOST_REQUESTS = 50_000
_MOST_NAMED = 4


@register_check
class Replicas(Check):
    name = "replicas"
    order = 38

    def __init__(self) -> None:
        self._outcomes: Counter[tuple[str, str]] = Counter()
        self._steps: Counter[tuple[str, int]] = Counter()
        self._of: dict[str, str] = {}  # for the requests that a finding may name

    def merge(self, other: Self) -> None:
        self._outcomes.update(other._outcomes)
        self._steps.update(other._steps)
        if len(self._of) < _MOST_REQUESTS:
            self._of |= other._of

    def update(self, rows: Columns) -> None:
        if not (named := rows.has("replica")).any():
            return
        replica, first_token_s = rows.rows["replica"], rows.reported_s["first_token"]
        self._outcomes.update(counts(replica.filter(named), rows.rows["outcome"].filter(named)))
        timed = named & rows.measured & rows.among("outcome", "useful") & ~np.isnan(first_token_s)
        self._steps.update(counts(replica.filter(timed), step_of(first_token_s[timed])))
        missed_needle = rows.has("needle_block") & ~rows["needle_found"]
        is_odd = ~rows["on_time"] | missed_needle | rows.has("arm") | rows.at(rows.items("findings")[0])
        self._of = dict(zip(rows["request_id"][named & is_odd], rows["replica"][named & is_odd], strict=True))

    def result(self, run: Run) -> Result:
        outcomes: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for (name, outcome), count in sorted(self._outcomes.items()):
            outcomes[name][outcome] = count
        steps = {name: {at: n for (of, at), n in self._steps.items() if of == name} for name in outcomes}
        yield Section("replicas", [ReplicaResult(name, outcomes[name], percentiles_of(steps[name])) for name in steps])
        if audit := run.manifest.audit:
            unvisited = [node.name for node in direct_nodes(run.manifest.target) if node.name not in audit.direct]
            if unvisited:
                yield NotCovered(f"{', '.join(unvisited)} at their own URLs (the target's key or model was refused)")

    def placed(self, finding: Finding) -> Finding:
        """Adds the replicas of a finding's requests, where more than one was seen."""
        found = Counter(self._of[request] for request in finding.requests if request in self._of)
        if not found or len({name for name, _ in self._outcomes}) < 2:
            return finding
        (name, count), listed = found.most_common(1)[0], len(finding.requests)
        if count == listed:
            which = "It" if count == 1 else f"All {count:,}" if count >= finding.count else f"The first {count:,}"
            words = f"{which} came from replica {name}."
        else:
            named = [f"{count:,} from {name}" for name, count in found.most_common(_MOST_NAMED)]
            rest = listed - sum(count for _, count in found.most_common(_MOST_NAMED))
            words = f"By replica: {', '.join(named)}" + (f", and {rest:,} from others or unnamed." if rest else ".")
        return replace(finding, message=f"{finding.message} {words}", replicas=dict(found.most_common()))
