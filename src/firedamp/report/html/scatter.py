"""First-token time against prompt length, where an answer that skipped its prefill stands out.

Forbidden requests are kept one by one. The rest are thinned to one in each cell of a grid, which coarsens as they
come. Unlike a random sample, that never loses an outlier.
"""

import numpy as np

from firedamp.judge.columns import Columns, Floats
from firedamp.judge.floor import floor_s
from firedamp.record.manifest import Manifest
from firedamp.report.html import scales
from firedamp.report.html.charts import Area, Chart, Crosses, Dots, Layer, Line, Rules
from firedamp.spec.text import seconds

MOST_FORBIDDEN = 10_000
_MOST_DOTS = 3000
_LEAST_S = 1e-4
# By style, in the order of drawing.
_KINDS = {
    "cancelled": "cancelled",
    "cached": "useful, with text sent before",
    "useful": "useful",
    "unproven": "unproven",
    "refused": "refused",
    "forbidden": "further forbidden",
}


class Scatter:
    def __init__(self) -> None:
        self._forbidden: list[tuple[float, float, str]] = []  # tokens, seconds, request
        self._forbidden_count = 0
        self._dots: Floats = np.empty((0, 3))  # kind, tokens, seconds
        self._dotted_count = 0
        self._cells_per_doubling = 512.0

    def count(self, rows: Columns) -> None:
        tokens = np.maximum(rows["prompt_tokens"], 1)
        times_s = np.fmax(np.where(rows.has("first_token_s"), rows["first_token_s"], rows["total_s"]), _LEAST_S)
        kinds = np.select([rows.among("outcome", kind) for kind in _KINDS], range(len(_KINDS)), -1)
        kinds[rows.among("outcome", "useful") & (rows["new_tokens"] < 0.9 * tokens)] = list(_KINDS).index("cached")
        forbidden = np.flatnonzero(rows.among("outcome", "forbidden"))
        kept = forbidden[: MOST_FORBIDDEN - len(self._forbidden)]
        requests = rows.rows["request_id"].take(kept).to_pylist()
        self._forbidden += zip(tokens[kept].tolist(), times_s[kept].tolist(), requests, strict=True)
        self._forbidden_count += len(forbidden)
        kinds[kept] = -1
        self._dotted_count += int((kinds >= 0).sum())
        self._dots = np.concatenate([self._dots, np.column_stack([kinds, tokens, times_s])[kinds >= 0]])
        while len(self._dots) > _MOST_DOTS:
            across, up = (np.floor(np.log2(self._dots[:, 1:] / _LEAST_S) * self._cells_per_doubling).astype(np.int64)).T
            cells = self._dots[:, 0].astype(np.int64) << 40 | across << 20 | up
            self._dots = self._dots[np.unique(cells, return_index=True)[1]]
            if len(self._dots) > _MOST_DOTS:
                self._cells_per_doubling /= 1.25

    def charts(self, manifest: Manifest) -> list[Chart]:
        points = np.array([*self._dots[:, 1:], *(point[:2] for point in self._forbidden)])
        if not len(points):
            return []
        limits = _limits(manifest)
        longest = max([points[:, 0].max(), *limits])
        crowded = self._dotted_count > len(self._dots) or np.quantile(points[:, 0], 0.75) < longest / 8
        x = scales.logarithmic([points[:, 0].min(), longest]) if crowded else scales.linear(longest)
        lengths = np.geomspace(x.low, x.high, 160) if crowded else np.linspace(1, x.high, 160)
        floor = [(n, s) for n, s in zip(lengths.tolist(), floor_s(manifest, lengths).tolist(), strict=True) if s > 0]
        y = scales.logarithmic([points[:, 1].min(), points[:, 1].max(), *(s for _, s in floor[-1:])], scales.short_s)
        crosses = [(n, s, f"{request}: {n:,} tokens, {seconds(s)}") for n, s, request in self._forbidden]
        layers: list[Layer] = [
            Area("under-floor", floor and [(floor[0][0], y.low), *floor, (x.high, y.low)], "too fast for an answer"),
            Line("floor", floor, "floor"),
            Rules("limit", [(tokens, y.low, f"{name} {tokens:,}") for tokens, name in limits.items()]),
            *(
                Dots(style, self._dots[self._dots[:, 0] == at, 1:].tolist(), name, 3.2 if len(self._dots) < 500 else 2)
                for at, (style, name) in enumerate(_KINDS.items())
            ),
            Crosses("forbidden", crosses, "forbidden"),
        ]
        title = "Time to the first token, against the prompt's length"
        return [Chart("first-token", title, x, y, layers, 360, "prompt tokens", note=self._note(bool(floor)))]

    def _note(self, floored: bool) -> str:
        notes = [
            "Every role, timed from the start of the upload. A request with no token, or an unstreamed one, is drawn "
            "at its end.",
            "The floor binds neither refusals nor text that was sent before." if floored else "No floor applied.",
        ]
        if self._dotted_count > len(self._dots):
            notes.append(
                f"{len(self._dots):,} dots stand for {self._dotted_count:,} requests: one for all of an outcome that "
                "lie close together, so they show where requests fell, and not how many."
            )
        if self._forbidden_count > len(self._forbidden):
            notes.append(
                f"Of {self._forbidden_count:,} forbidden requests, the first {MOST_FORBIDDEN:,} have a cross each, and "
                "the rest are among the dots."
            )
        elif self._forbidden:
            notes.append("Each forbidden request has a cross of its own.")
        return " ".join(notes)


def _limits(manifest: Manifest) -> dict[int, str]:
    """Names the target's limits, by their lengths."""
    context, pool = manifest.target.context_tokens, manifest.target.pool_tokens
    named = {pool: "pool", context: "pool and context" if pool == context else "context"}
    return {tokens: name for tokens, name in named.items() if tokens}
