"""The run over time: outcomes, useful throughput, KV use and the tester's lateness, under the bands of its faults."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firedamp.judge.columns import Columns, Floats
from firedamp.record.journal import Entry
from firedamp.record.rows import OUTCOMES
from firedamp.report.html import scales
from firedamp.report.html.charts import SERIES_STYLES, Boxes, Chart, Crosses, Layer, Line, Words
from firedamp.spec.text import seconds

_SLOTS = 4096
_FEWEST_BARS, _MOST_BARS, _REQUESTS_A_BAR = 16, 96, 8
_MOST_NODES = len(SERIES_STYLES)
_MOST_PHASES = 12
_STACKED = ("useful", "unproven", "cancelled", "unsent", "lost", "refused", "forbidden")
_THROUGHPUT = {"requests": "requests", "prompt_tokens": "prompt tokens", "output_tokens": "output tokens"}
_SUMS = (*OUTCOMES, *_THROUGHPUT, *(f"overtime_{name}" for name in _THROUGHPUT), "any_forbidden", "due", "late_s")
Span = tuple[str, float, float]  # a name, and from when to when


class Timeline:
    """Sums in a fixed number of slots, which double in width whenever the run outgrows them."""

    def __init__(self) -> None:
        self._slot_s = 1 / 256
        self._used = 0
        self._sums = {name: np.zeros(_SLOTS) for name in _SUMS}
        self._worst_late_s: Floats = np.zeros(_SLOTS)
        self._phases: dict[str, tuple[float, float]] = {}

    def count(self, rows: Columns) -> None:
        sent_s = np.maximum(rows["sent_s"], 0)
        ended_s = sent_s + np.nan_to_num(rows["total_s"])
        while ended_s.max() >= _SLOTS * self._slot_s:
            self._widen()
        sent, ended = ((at_s / self._slot_s).astype(np.int64) for at_s in (sent_s, ended_s))
        self._used = max(self._used, int(ended.max()) + 1)
        workload = rows.among("role", "workload")
        late_s = np.maximum(rows["late_s"], 0) * workload
        good, overtime = workload & rows["on_time"], rows.ordinary & ~workload & rows["on_time"]
        sizes = dict(
            zip(_THROUGHPUT, (1, rows["prompt_tokens"], np.nan_to_num(rows["server_output_tokens"])), strict=True)
        )
        # A fault's flood of refusals would dwarf the traffic that it is there to disturb.
        stacked = rows.ordinary | ~rows.among("role", "fault")
        for slots, name, amounts in (
            *((ended, outcome, stacked & rows.among("outcome", outcome)) for outcome in OUTCOMES),
            (ended, "any_forbidden", rows.among("outcome", "forbidden")),
            *((ended, name, good * size) for name, size in sizes.items()),
            *((ended, f"overtime_{name}", overtime * size) for name, size in sizes.items()),
            (sent, "due", workload),
            (sent, "late_s", late_s),
        ):
            self._sums[name] += np.bincount(slots, amounts, _SLOTS)
        np.maximum.at(self._worst_late_s, sent, late_s)
        for phase in pc.unique(rows.rows["phase"].filter(workload).drop_null()).to_pylist():
            here = workload & rows.among("phase", phase)
            first_s, last_s = self._phases.get(phase, (np.inf, 0.0))
            self._phases[phase] = min(first_s, float(sent_s[here].min())), max(last_s, float(ended_s[here].max()))

    def _widen(self) -> None:
        later = np.zeros(_SLOTS // 2)
        self._sums = {name: np.append(sums.reshape(-1, 2).sum(axis=1), later) for name, sums in self._sums.items()}
        self._worst_late_s = np.append(self._worst_late_s.reshape(-1, 2).max(axis=1), later)
        self._slot_s, self._used = 2 * self._slot_s, (self._used + 1) // 2

    def _bars(self) -> tuple[list[int], Floats]:
        """Each bar's first slot, and the edges of all in seconds. The last bar takes in what is left over."""
        requests = sum(self._sums[outcome].sum() for outcome in OUTCOMES)
        slots = -(-self._used // int(np.clip(requests // _REQUESTS_A_BAR, _FEWEST_BARS, _MOST_BARS)))
        starts = list(range(0, max(self._used - slots // 2, 1), slots))
        return starts, np.array([*starts, self._used]) * self._slot_s

    def charts(self, journal: list[Entry], kv_use: pa.Table, *, throughput: bool) -> list[Chart]:
        if not self._used:
            return []
        starts, edges_s = self._bars()
        sums = {name: np.add.reduceat(slots, starts) for name, slots in self._sums.items()}
        frame = _Frame(edges_s, journal)
        phases = sorted(((name, *span) for name, span in self._phases.items()), key=lambda span: span[1])
        return [
            *frame.lanes(phases if 1 < len(phases) <= _MOST_PHASES else []),
            frame.outcomes(sums),
            *(frame.throughput(sums) if throughput else ()),
            *frame.kv_use(kv_use),
        ]

    def lateness(self, journal: list[Entry]) -> list[Chart]:
        if not self._worst_late_s.any():
            return []
        starts, edges_s = self._bars()
        due, late_s = (np.add.reduceat(self._sums[name], starts) for name in ("due", "late_s"))
        worst_s, frame = np.maximum.reduceat(self._worst_late_s, starts), _Frame(edges_s, journal)
        layers = [frame.bars("pale", worst_s, "worst"), frame.bars("ink", late_s / np.maximum(due, 1), "mean")]
        note = "Lateness is the tester's doing, and counts in the times that objectives are held to."
        y = scales.linear(max(float(worst_s.max()), 0.01), scales.short_s)
        return [frame.chart("lateness", "How long after it was due a request was sent", y, layers, note=note)]


def _fault_spans(journal: list[Entry], end_s: float) -> tuple[list[Span], list[Span]]:
    """Gives the spans of each fault's activity, and of its recovery. One with no end runs to the last."""
    times: dict[str, dict[str, float]] = {}
    for entry in journal:
        if entry.at_s is not None:
            times.setdefault(entry.fault, {}).setdefault(entry.event, entry.at_s)
    active, recovering = [], []
    for fault, at_s in times.items():
        if "injecting" in at_s:
            active.append((fault, at_s["injecting"], at_s.get("ended", end_s)))
            if "ended" in at_s:
                recovering.append((fault, at_s["ended"], at_s.get("recovered", at_s.get("not_recovered", end_s))))
    return active, recovering


class _Frame:
    """What the charts over time share: their x, their bars and the faults behind them."""

    def __init__(self, edges_s: Floats, journal: list[Entry]) -> None:
        self._edges_s = edges_s
        self._widths_s = np.diff(edges_s)
        self._x = scales.clock(max([float(edges_s[-1]), *(entry.at_s or 0 for entry in journal)]))
        self._active, self._recovering = _fault_spans(journal, self._x.high)

    def chart(
        self, name: str, title: str, y: scales.Scale, layers: list[Layer], height_px: int = 110, note: str = ""
    ) -> Chart:
        bands = [
            Boxes(style, [(began_s, y.low, ended_s, y.high, fault) for fault, began_s, ended_s in spans])
            for style, spans in (("band recovering", self._recovering), ("band active", self._active))
        ]
        return Chart(name, title, self._x, y, [*bands, *layers], height_px, note=note)

    def bars(self, style: str, heights: Floats, name: str = "", base: Floats | None = None) -> Boxes:
        bottoms = np.zeros(len(heights)) if base is None else base
        corners = np.column_stack([self._edges_s[:-1], bottoms, self._edges_s[1:], bottoms + heights])
        return Boxes(f"bars {style}", [(*bar, "") for bar in corners[heights > 0].tolist()], name)

    def lanes(self, phases: list[Span]) -> Iterator[Chart]:
        """Draws the phases and faults in lanes. Faults that repeat share one."""

        def lane_of(style: str, name: str) -> tuple[bool, str]:
            return (False, name) if style == "phase" else (True, name.rpartition("-")[0] or name)

        groups = {"phase": phases, "active": self._active, "recovering": self._recovering}
        began_s: dict[tuple[bool, str], float] = {}
        for style, spans in groups.items():
            for name, from_s, _ in spans:
                began_s.setdefault(lane_of(style, name), from_s)
        if not began_s:
            return
        place = {lane: -1.0 - at for at, lane in enumerate(began_s)}
        layers: list[Layer] = [
            Boxes(
                f"lane {style}",
                [(a, place[lane_of(style, n)] - 0.42, b, place[lane_of(style, n)] - 0.1, n) for n, a, b in spans],
                {"active": "fault", "recovering": "until it was seen to recover"}.get(style, style),
            )
            for style, spans in groups.items()
        ]
        layers.append(Words("", [(began_s[lane], place[lane] + 0.02, lane[1][:40]) for lane in place]))
        title = " and ".join(
            name for name, spans in (("phases", phases), ("faults", self._active)) if spans
        ).capitalize()
        yield Chart("lanes", title, self._x, scales.lanes([""] * len(place)), layers, 26 + 25 * len(place))

    def outcomes(self, sums: dict[str, Floats]) -> Chart:
        layers: list[Layer] = []
        base = np.zeros(len(self._widths_s))
        for outcome in _STACKED:
            layers.append(self.bars(outcome, sums[outcome] / self._widths_s, outcome, base))
            base = base + sums[outcome] / self._widths_s
        # One forbidden answer among thousands would be too thin to see.
        top, middles_s = float(base.max()), self._edges_s[:-1] + self._widths_s / 2
        marks = [
            (float(at_s), 1.1 * top, f"{n:,.0f} forbidden")
            for at_s, n in zip(middles_s, sums["any_forbidden"], strict=True)
            if n
        ]
        layers.append(Crosses("forbidden", marks, "marks a bar with any"))
        note = f"Counted as they ended, in bars of {seconds(float(self._widths_s[0]))}, probes and audits included."
        note += " A fault's own requests are not in the bars, but get a cross if forbidden." if self._active else ""
        return self.chart("outcomes", "Outcomes a second", scales.linear(1.12 * top), layers, 200, note)

    def throughput(self, sums: dict[str, Floats]) -> Iterator[Chart]:
        names = [name for name in _THROUGHPUT if sums[name].any()]
        for name in names:
            rates, overtime = sums[name] / self._widths_s, sums[f"overtime_{name}"] / self._widths_s
            layers: list[Layer] = [self.bars("useful", rates), self.bars("cached", overtime, "in overtime", rates)]
            title = f"Useful throughput: {_THROUGHPUT[name]} a second"
            y = scales.linear(float((rates + overtime).max()))
            note = "Useful throughput counts only the workload, and only answers that met their objectives' times."
            note += " Overtime is its traffic, kept up for a fault or an audit." if overtime.any() else ""
            yield self.chart(f"useful-{name}", title, y, layers, 90, note if name == names[-1] else "")

    def kv_use(self, samples: pa.Table) -> Iterator[Chart]:
        """Draws each node's highest use in each short stretch. A line breaks where its node missed several scrapes."""
        samples = samples.filter(pc.is_finite(samples["value"]))
        if not len(samples):
            return
        slot_s = self._x.high / 300
        slots = pa.table(
            {"node": samples["node"], "slot": samples["at_s"].to_numpy() // slot_s, "use": samples["value"]}
        )
        highest = slots.group_by(["node", "slot"], use_threads=False).aggregate([("use", "max")]).sort_by("slot")
        nodes: dict[str, list[tuple[float, float]]] = {}
        for row in highest.to_pylist():
            nodes.setdefault(row["node"], []).append(((row["slot"] + 0.5) * slot_s, row["use_max"]))
        fullest = sorted(nodes, key=lambda node: -max(use for _, use in nodes[node]))[:_MOST_NODES]
        layers: list[Layer] = [Line(SERIES_STYLES[at], _broken(nodes[n]), n) for at, n in enumerate(sorted(fullest))]
        note = f"The {_MOST_NODES} fullest of {len(nodes):,} nodes." if len(nodes) > _MOST_NODES else ""
        y = scales.Scale(0, 1.04, [[0, 0.5, 1]], lambda share: f"{share:.0%}")
        yield self.chart("kv-use", "KV pool in use, by the target's own metrics", y, layers, 130, note)


def _broken(points: list[tuple[float, float]]) -> list[tuple[float | None, float | None]]:
    gaps_s = np.diff([at_s for at_s, _ in points])
    longest_s = 3 * np.median(gaps_s) if len(gaps_s) else 0
    line: list[tuple[float | None, float | None]] = [points[0], points[0]]  # twice, so that a lone point shows
    for point, gap_s in zip(points[1:], gaps_s, strict=True):
        line += [(None, None), point, point] if gap_s > longest_s else [point]
    return line
