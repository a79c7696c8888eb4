"""The workload's latency by tenant and length, so that one tenant's slowness can't hide in the whole."""

from collections import Counter, defaultdict

import numpy as np

from firedamp.judge.columns import Columns
from firedamp.judge.latency import timed as timed_answers
from firedamp.judge.objectives import WORDS
from firedamp.judge.stats.buckets import band_name, band_of, counts, quantile
from firedamp.record.steps import step_of
from firedamp.report.html import scales
from firedamp.report.html.charts import Boxes, Chart, Dots, Layer, Words
from firedamp.spec.text import plain, seconds

_MOST_TENANTS = 5  # in a band
_MANY_TENANTS = 50  # beyond which times are counted in steps of 9%, not 1%, to keep the fold small
_NAME_LETTERS = 12


class Latency:
    def __init__(self) -> None:
        # By measure, band and tenant: how many useful answers there were at each step of time.
        self._times: dict[str, dict[int, dict[str, Counter[int]]]] = {"first_token": {}, "total": {}}

    def count(self, rows: Columns) -> None:
        useful = timed_answers(rows)
        grain = 1 if len(rows.manifest.scenario.tenants) <= _MANY_TENANTS else 8
        for measure, bands in self._times.items():
            timed = useful & ~np.isnan(rows.reported_s[measure])
            keys = band_of(rows["prompt_tokens"][timed]), rows.rows["tenant"].filter(timed)
            steps = (step_of(rows.reported_s[measure][timed]) + grain // 2) // grain * grain
            for (band, tenant, step), count in counts(*keys, steps).items():
                bands.setdefault(band, defaultdict(Counter))[tenant][step] += count

    def charts(self) -> list[Chart]:
        measure = "first_token" if self._times["first_token"] else "total"
        if not (bands := self._times[measure]):
            return []
        names: list[str] = []
        headings = []
        lanes: list[tuple[int, float, float, float, str]] = []
        for band, tenants in sorted(bands.items()):
            times_s = {name: [quantile(steps, share) for share in (0.5, 0.9, 0.99)] for name, steps in tenants.items()}
            slowest = sorted(times_s, key=lambda name: (-times_s[name][1], name))[:_MOST_TENANTS]
            among = f", the {len(slowest)} slowest of {len(tenants):,}" if len(tenants) > len(slowest) else ""
            answers = sum(steps.total() for steps in tenants.values())
            names.append("")
            headings.append((0, -len(names) - 0.25, f"{band_name(band)} ({answers:,}){among}"))
            for name in sorted(slowest):
                names.append(_shortened(plain(name)))
                tip = f"{name}, {tenants[name].total():,} answers: {', '.join(map(seconds, times_s[name]))}"
                p50, p90, p99 = times_s[name]
                lanes.append((-len(names), p50, p90, p99, tip))
        layers: list[Layer] = [
            Boxes("pale", [(p50, at - 0.12, p99, at + 0.12, tip) for at, p50, _, p99, tip in lanes], "to p99"),
            Boxes("mid", [(p50, at - 0.22, p90, at + 0.22, tip) for at, p50, p90, _, tip in lanes], "to p90"),
            Dots("ink", [(p50, at) for at, p50, *_ in lanes], "median"),
            Words("heading", headings),
        ]
        x = scales.logarithmic((time_s for lane in lanes for time_s in lane[1:4]), scales.short_s)
        title = f"{WORDS[measure].capitalize()}, by tenant and length"
        note = (
            "By prompt tokens, with the number of answers: the workload's useful ones, timed from when they were due."
        )
        note += " Only a streamed answer has a first token." if measure == "first_token" else ""
        return [Chart("latency", title, x, scales.lanes(names), layers, 26 + 18 * len(names), labels_px=96, note=note)]


def _shortened(name: str) -> str:
    """Shortens a name in its middle, since numbered tenants differ in their ends."""
    return name if len(name) <= _NAME_LETTERS else f"{name[: _NAME_LETTERS - 5]}…{name[-4:]}"
