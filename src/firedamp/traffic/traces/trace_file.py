"""Turns a trace into recipes. It is read twice and never held: once to learn which blocks recur, and once to send it.

A block that recurs becomes a part, and the rest of a row is a private document, which is all that the floor covers. A
recurring first block is taken for a system prompt, and is public. Rows that share their second block go to one tenant,
so that no sharing scope takes their hits away.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from firedamp.record.manifest import TraceFacts
from firedamp.record.rows import Part, Recipe
from firedamp.spec.lengths import LogNormal, Spread
from firedamp.spec.scenario import MAX_CONCURRENCY, Phase
from firedamp.traffic import costs
from firedamp.traffic.draws import draws
from firedamp.traffic.recipes import MIN_PROMPT_TOKENS, TICKET_TOKENS, Recipes
from firedamp.traffic.traces import formats
from firedamp.traffic.traces.formats import BLOCK_TOKENS, Row

PHASE = "replay"
_SLOTS = 1 << 24  # ids that collide here only seem to recur, which costs them their floor
_ENDING_TOKENS = 128  # kept for the row's own code and ticket
_LEAST_PART_TOKENS = 64
_LEAST_SPAN_S = 0.001


class TraceFile:
    def __init__(self, path: Path, most_rows: int | None, within_s: float | None) -> None:
        """Reads the trace once for its totals and recurring blocks. `within_s` is on the trace's own clock."""
        self._path, self._most_rows, self._within_s = path, most_rows, within_s
        self._seen = np.zeros(_SLOTS, np.uint8)
        self._totals, self._longest = np.zeros(2, np.int64), np.zeros(2, np.int64)
        self.count = hit_tokens = outputs_lengthened = 0
        for row in self._all_rows():
            slots = [each % _SLOTS for each in row.ids]
            hit_tokens += BLOCK_TOKENS * int(np.cumprod(self._seen[slots] > 0).sum())
            self._seen[slots] = np.minimum(self._seen[slots] + 1, 2)
            self._totals += row[1:3]
            self._longest = np.maximum(self._longest, row[1:3])
            outputs_lengthened += row.output_tokens < TICKET_TOKENS
            self.count, self.span_s = self.count + 1, max(row.at_s, _LEAST_SPAN_S)
        prompt_tokens, output_tokens = self._totals.tolist()
        self.facts = TraceFacts(
            self.count, prompt_tokens, output_tokens, hit_tokens / max(1, prompt_tokens), outputs_lengthened
        )

    def _all_rows(self) -> Iterator[Row]:
        rows = itertools.islice(formats.read(self._path), self._most_rows)
        return itertools.takewhile(lambda row: self._within_s is None or row.at_s < self._within_s, rows)

    def rows(self) -> Iterator[Row]:
        """Yields the rows, each with only the ids that recur."""
        for row in itertools.islice(self._all_rows(), self.count):
            yield row._replace(ids=list(itertools.takewhile(lambda each: self._seen[each % _SLOTS] > 1, row.ids)))

    @property
    def has_pace(self) -> bool:
        return self.span_s > _LEAST_SPAN_S

    def phase(self, speed: float) -> Phase:
        """Summarises the trace as a phase, to calibrate the floor, time faults, and make any load beyond its end."""
        prompts, outputs = (
            Spread(lognormal=LogNormal(str(max(least, total // self.count)), 0.5, str(least), str(max(least, longest))))
            for least, total, longest in zip(
                (MIN_PROMPT_TOKENS, TICKET_TOKENS), self._totals, self._longest, strict=True
            )
        )
        duration_s = self.span_s / speed
        # Rows that all share one time have no rate. They are kept up at as many at once.
        rate, at_once = (self.count / duration_s, None) if self.has_pace else (None, min(self.count, MAX_CONCURRENCY))
        return Phase(PHASE, duration_s, self.count, at_once, rate, prompt_tokens=prompts, output_tokens=outputs)


def recipe(recipes: Recipes, index: int, row: Row, speed: float, serial: int) -> Recipe:
    manifest = recipes.manifest
    tenant = recipes.numbering.deal(0, *(("block", row.ids[1]) if row.ids[1:] else ("row", index)))
    parts, room = [], row.prompt_tokens - _ENDING_TOKENS
    for at, each in enumerate(row.ids):
        if (tokens := min(BLOCK_TOKENS, room - at * BLOCK_TOKENS)) >= _LEAST_PART_TOKENS:
            part = Part("shared", each % 2**62, tenant) if at else Part("public", each % 2**62)
            parts.append(costs.sized(manifest, part, tokens))
    source = draws(manifest.seed, "row", index)
    return recipes.ordinary(
        recipes.numbering.chosen(serial, tenant),
        max(row.prompt_tokens, MIN_PROMPT_TOKENS),
        max(row.output_tokens, TICKET_TOKENS),
        (next(source), next(source), next(source)),
        phase=PHASE,
        due_s=row.at_s / speed,
        group=recipes.groups[0][tenant],
        parts=parts,
        lengthened=row.prompt_tokens < MIN_PROMPT_TOKENS,
    )
