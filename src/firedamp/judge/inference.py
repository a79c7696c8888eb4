"""Learns what no single row can tell: which errors were length refusals, which names fallbacks, which keys expired.

It takes a pass of its own over a run's rows, before they are judged for the last time.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from firedamp.judge.columns import Columns, Mask
from firedamp.record.manifest import Inferred, Manifest
from firedamp.record.steps import step_of

_STRAY_SHARE = 0.01  # of the answers: so few 4xx under a length are errors of their own, and don't hide the limit
_LEAST_REFUSALS_OF_A_KEY = 3
_LEAST_FALLBACKS = 3
_MOST_NAMES = 1000


def with_inferred(manifest: Manifest, parts: Iterable[pa.Table]) -> Manifest:
    inference = Inference(manifest)
    for rows in parts:
        inference.count(rows)
    return inference.manifest()


class Inference:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._others = {name: Inference(manifest.of_model(name)) for name in manifest.models}
        self._answers = 0
        # Some limits are on the prompt, and some on the prompt and its output budget together.
        self._longest_answered = [0, 0]
        self._longest_rejected = [0, 0]
        self._rejected_by_step = Counter[int](), Counter[int]()
        self._first_rejected_s = math.inf
        self._last_answered_s: dict[str, float] = {}
        self._last_refused_s: dict[str, list[float]] = {}
        self._names: dict[str, tuple[int, int, int]] = {}  # the shortest prompt, the longest, and how many

    def count(self, table: pa.Table) -> None:
        for name, _, rows in Columns(table, self._manifest).of_each_model:
            self._others.get(name or "", self)._count(rows)

    def _count(self, rows: Columns) -> None:
        answered = rows.answered & rows.among("credential", "own")
        self._answers += int(answered.sum())
        rejected = rows.rejected & rows.calm
        self._first_rejected_s = float(rows["sent_s"][rejected].min(initial=self._first_rejected_s))
        for at, tokens in enumerate((rows["prompt_tokens"], rows["prompt_tokens"] + rows["output_tokens"])):
            self._longest_answered[at] = int(tokens[answered].max(initial=self._longest_answered[at]))
            self._longest_rejected[at] = int(tokens[rejected].max(initial=self._longest_rejected[at]))
            self._rejected_by_step[at].update(step_of(tokens[rejected]).tolist())

        for group in _grouped(rows, answered, "tenant", ("sent_s", "max")):
            tenant = group["tenant"]
            self._last_answered_s[tenant] = max(group["sent_s_max"], self._last_answered_s.get(tenant, 0.0))
        refused = rows.among("refusal", "credentials") & rows.among("credential", "own")
        for group in _grouped(rows, refused, "tenant", ("sent_s", "list")):
            times_s = sorted(self._last_refused_s.get(group["tenant"], []) + group["sent_s_list"])
            self._last_refused_s[group["tenant"]] = times_s[-_LEAST_REFUSALS_OF_A_KEY:]

        named, measures = (
            answered & rows.has("server_model") & ~rows.has("trial"),
            [("prompt_tokens", f) for f in ("min", "max", "count")],
        )
        for group in _grouped(rows, named, "server_model", *measures):
            name, (shortest, longest, count) = group["server_model"], (group[f"{a}_{b}"] for a, b in measures)
            if name in self._names or len(self._names) < _MOST_NAMES:
                known = self._names.get(name, (shortest, longest, 0))
                self._names[name] = min(shortest, known[0]), max(longest, known[1]), count + known[2]

    def manifest(self) -> Manifest:
        return replace(self._manifest, inferred=self._inferred())

    def _inferred(self) -> Inferred:
        keys_refused_after_s = {
            tenant: last_s
            for tenant, times_s in sorted(self._last_refused_s.items())
            if len(times_s) == _LEAST_REFUSALS_OF_A_KEY and times_s[0] > (last_s := self._answered_until_s(tenant))
        }
        return Inferred(
            longest_prompt_tokens=self._longest_answered[0],
            longest_total_tokens=self._longest_answered[1],
            refuses_longer=bool(self._answers) and any(map(self._rejects_only_longer, (0, 1))),
            answered_since=max(self._last_answered_s.values(), default=-1.0) >= self._first_rejected_s,
            fallback_models=self._fallback_models(),
            keys_refused_after_s=keys_refused_after_s,
            of_models={name: each._inferred() for name, each in self._others.items()},
        )

    def _answered_until_s(self, tenant: str) -> float:
        return self._last_answered_s.get(tenant, -1.0)

    def _rejects_only_longer(self, measure: int) -> bool:
        longest = self._longest_answered[measure]
        shorter = sum(count for step, count in self._rejected_by_step[measure].items() if step < step_of(longest))
        return self._longest_rejected[measure] > longest and shorter <= _STRAY_SHARE * self._answers

    def _fallback_models(self) -> list[str]:
        """The names that answered only prompts longer than any which the first probes' names answered."""
        known = [self._names[name][1] for name in self._manifest.served_models if name in self._names]
        return sorted(
            name
            for name, (shortest, _, count) in self._names.items()
            if shortest > max(known, default=math.inf) and count >= _LEAST_FALLBACKS
        )


def _grouped(rows: Columns, wanted: Mask, key: str, *measures: tuple[str, str]) -> list[dict[str, Any]]:
    table = rows.rows.select([key, measures[0][0]]).filter(wanted)
    groups: list[dict[str, Any]] = table.group_by(key, use_threads=False).aggregate(list(measures)).to_pylist()
    return groups
