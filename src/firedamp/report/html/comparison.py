"""A comparison's page. An entry that failed is in the table and in no chart, since its speed counts for nothing."""

from collections.abc import Iterator
from pathlib import Path

from firedamp.judge.capacity.search import of_the_target, standing
from firedamp.judge.compare.comparison import FIGURE_WORDS
from firedamp.judge.compare.entries import THROUGHPUT, VERIFIED
from firedamp.judge.objectives import WORDS
from firedamp.record.comparison import Comparison, Entry
from firedamp.record.store import write_whole
from firedamp.report.html import scales
from firedamp.report.html.charts import SERIES_STYLES, Chart, Dots, Layer, Line
from firedamp.report.html.frontier import Build, frontier_charts
from firedamp.report.html.page import render
from firedamp.report.html.search import against_rate, percentile, points, useful_rate
from firedamp.report.terminal import comparison as compare
from firedamp.spec.errors import InputError

Curves = dict[int, list[tuple[float, float]]]  # by the entry's position
_RATES = {THROUGHPUT: ": requests a second", VERIFIED: " a second"}


def write_comparison(path: Path, comparison: Comparison) -> None:
    entries = comparison.entries
    drawn = {at: entry for at, entry in enumerate(entries) if entry.verdict != "fail"}
    page = render(
        "comparison.html",
        comparison=comparison,
        compare=compare,
        figures=compare.figure_headings(entries),
        frontier=list(frontier_charts(list(_builds(drawn)))),
        of_searches=list(_of_searches(drawn)),
        of_runs=list(_of_runs(drawn)),
    )
    try:
        write_whole(path, page.encode())
    except OSError as error:
        raise InputError(f"--html: cannot write {path}: {error.strerror}") from None


def _builds(entries: dict[int, Entry]) -> Iterator[Build]:
    for at, entry in entries.items():
        if entry.curve and entry.curve[0].unit != "requests/s":
            steps, limit = of_the_target(standing(entry.curve)), entry.held.rate if entry.held else None
            yield Build(f"[{at + 1}] {entry.build}", steps, limit, entry.load_only, at)


def _layers(curves: Curves, entries: dict[int, Entry]) -> list[Layer]:
    layers: list[Layer] = []
    for at, curve in curves.items():
        style = SERIES_STYLES[at % len(SERIES_STYLES)]
        layers += [Line(style, curve, f"[{at + 1}] {entries[at].build}"), Dots(style, curve)]
    return layers


def _values(curves: Curves) -> list[float]:
    return [value for curve in curves.values() for _, value in curve]


def _of_searches(entries: dict[int, Entry]) -> Iterator[Chart]:
    steps = [step for entry in entries.values() for step in of_the_target(entry.curve)]
    figures = {"useful-rate": ("Useful throughput: requests a second", useful_rate)}
    times = {m: (f"{WORDS[m].capitalize()}, p95", percentile(m, "p95")) for m in ("first_token", "total")}
    for name, (title, figure) in (figures | times).items():
        curves = {at: points(of_the_target(entry.curve), figure) for at, entry in entries.items()}
        if values := _values(curves):
            y = scales.logarithmic(values, scales.short_s) if name in times else scales.linear(max(values))
            yield against_rate(name, title, y, steps, _layers(curves, entries))


def _of_runs(entries: dict[int, Entry]) -> Iterator[Chart]:
    for name, words in FIGURE_WORDS.items():
        sections = {at: entry.sections.get(name, []) for at, entry in entries.items()}
        curves = {at: [((n + 0.5) / len(each), value) for n, value in enumerate(each)] for at, each in sections.items()}
        if values := _values(curves):
            x = scales.Scale(0, 1, [[0, 0.5, 1]], lambda share: ("start", "middle", "end")[round(2 * share)])
            y = scales.linear(max(values), scales.short if name in _RATES else scales.short_s)
            title = words.capitalize() + _RATES.get(name, "")
            yield Chart(name, title, x, y, _layers(curves, entries), 150)
