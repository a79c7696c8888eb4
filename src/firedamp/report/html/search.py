"""A capacity search's page, and the curves that a comparison of searches uses too."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from firedamp.judge.capacity.search import of_the_target, standing
from firedamp.judge.objectives import WORDS
from firedamp.record.capacity import Capacity, Step
from firedamp.record.latency import MEASURES
from firedamp.record.manifest import Manifest
from firedamp.report.html import scales
from firedamp.report.html.charts import Boxes, Chart, Crosses, Dots, Layer, Line
from firedamp.report.html.frontier import Build, frontier_charts
from firedamp.report.html.page import render

_FATES = {"met": ("useful", "met"), "missed": ("refused", "missed"), "tester": ("unproven", "the tester fell behind")}
_FATES |= {"unclear": ("cancelled", "unclear")}
Figure = Callable[[Step], float | None]


def search_page(capacity: Capacity, first: Manifest, last: Manifest) -> str:
    build = Build("", of_the_target(standing(capacity.curve)), capacity.met_rate, capacity.load_only)
    is_drawn = capacity.course.search.is_closed_loop and capacity.verdict != "fail"
    charts = {"charts": _charts(capacity), "frontier": list(frontier_charts([build] if is_drawn else []))}
    return render("search.html", result=capacity, manifest=first, ended_at=last.ended_at, **charts)


def useful_rate(step: Step) -> float:
    return step.useful_throughput.requests_per_s


def percentile(measure: str, name: str) -> Figure:
    return lambda step: step.times_s.get(measure, {}).get(name)


def points(curve: Sequence[Step], figure: Figure) -> list[tuple[float, float]]:
    return sorted((step.rate, value) for step in curve if (value := figure(step)) is not None)


def against_rate(name: str, title: str, y: scales.Scale, steps: Sequence[Step], layers: list[Layer]) -> Chart:
    load = {"sessions": "live sessions", "users": "users"}.get(steps[0].unit, "arrivals a second")
    return Chart(name, title, scales.linear(max(step.rate for step in steps)), y, layers, 250, load)


def _charts(capacity: Capacity) -> Iterator[Chart]:
    if not (curve := capacity.curve):
        return
    fastest, sound = max(step.rate for step in curve), of_the_target(curve)
    ideal = [] if capacity.course.search.is_closed_loop else [(0.0, 0.0), (fastest, fastest)]
    y = scales.linear(max(*map(useful_rate, curve), fastest if ideal else 1))
    layers = [
        *_interval(capacity, y),
        *([Line("guide", ideal, "if every arrival were useful and on time")] if ideal else []),
        Line("ink", points(sound, useful_rate)),
        *_by_fate(curve, useful_rate),
    ]
    yield against_rate("useful-rate", "Useful throughput: requests a second", y, curve, layers)
    for measure in MEASURES:
        if measure in ("first_answer", "gap") and not _limits_s(capacity, measure):
            continue
        if not (tail := points(curve, percentile(measure, "p95"))):
            continue
        median, limits_s = points(sound, percentile(measure, "p50")), _limits_s(capacity, measure)
        y = scales.logarithmic([*(time_s for _, time_s in tail + median), *limits_s], scales.short_s)
        layers = [
            *_interval(capacity, y),
            *(Line("guide", [(0, limit_s), (2 * fastest, limit_s)], words) for limit_s, words in limits_s.items()),
            Line("mid", median, "median"),
            Dots("mid", median),
            Line("ink", points(sound, percentile(measure, "p95")), "p95"),
            *_by_fate(curve, percentile(measure, "p95")),
        ]
        yield against_rate(measure, f"{WORDS[measure].capitalize()}, of useful answers", y, curve, layers)


def _limits_s(capacity: Capacity, measure: str) -> Mapping[float, str]:
    timed = [objective for objective in capacity.objectives if measure in objective.times_s]
    return {o.times_s[measure]: f"objective: p{100 * o.met_by:g} within {o.times_s[measure]:g} s" for o in timed}


def _interval(capacity: Capacity, y: scales.Scale) -> Iterator[Layer]:
    if capacity.verdict != "fail" and capacity.met_rate and capacity.missed_rate:
        yield Boxes("band phase", [(capacity.met_rate, y.low, capacity.missed_rate, y.high, "")], "capacity lies here")


def _by_fate(curve: list[Step], figure: Figure) -> Iterator[Layer]:
    for fate, (style, words) in _FATES.items():
        yield Dots(f"large {style}", points([step for step in curve if step.fate == fate], figure), words, 5)
    failed = points([step for step in curve if step.fate == "failed"], figure)
    yield Crosses("forbidden", [(*point, "") for point in failed], "failed")
