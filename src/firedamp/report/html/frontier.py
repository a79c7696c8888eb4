"""The curve of throughput against each user's speed, for one search or several."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firedamp.record.capacity import CurvePoint, Step
from firedamp.report.html import scales
from firedamp.report.html.charts import SERIES_STYLES, Chart, Dots, Layer, Line, Words

_APART_X, _APART_Y = 0.07, 0.06  # of the axes, between the labels of points


class Build(NamedTuple):
    name: str  # none where it is alone
    steps: Sequence[Step]
    limit: float | None  # the highest load that met the objectives
    is_load_only: bool
    place: int = 0


class _Spot(NamedTuple):
    step: Step
    x: float
    y: float


def frontier_charts(builds: Sequence[Build]) -> Iterator[Chart]:
    points = [step.point for build in builds for step in build.steps if step.point]
    if not points:
        return
    answers = "answers that were NOT verified" if any(build.is_load_only for build in builds) else "verified answers"
    if all(point.gpu_tokens_per_s for point in points):
        yield _chart("frontier", "Output tokens a second for each GPU", "gpu_tokens_per_s", builds, f"Of {answers}.")
    else:
        note = f"Of {answers}. For a figure for each GPU, state `gpus` in the target's file."
        yield _chart("frontier", "Output tokens a second, in all", "tokens_per_s", builds, note)
    if all(point.cost_per_million_tokens for point in points):
        note = f"Of {answers}, at the GPUs' stated price. Prompts are in the cost, and not in the count."
        yield _chart("cost", "Cost of a million output tokens", "cost_per_million_tokens", builds, note)


def _spots(build: Build, figure: str) -> list[_Spot]:
    def spot(step: Step, point: CurvePoint) -> _Spot:
        return _Spot(step, point.user_tokens_per_s, getattr(point, figure))

    return [spot(step, step.point) for step in sorted(build.steps, key=lambda step: step.rate) if step.point]


def _chart(name: str, title: str, figure: str, builds: Sequence[Build], note: str) -> Chart:
    curves = [(build, _spots(build, figure)) for build in builds]
    everywhere = [spot for _, spots in curves for spot in spots]
    x, y = (scales.linear(1.06 * max(spot[axis] for spot in everywhere)) for axis in (1, 2))  # type: ignore[operator,type-var]
    bounded = [(build, spots) for build, spots in curves if any(step.fate == "missed" for step in build.steps)]
    limits = [spot for build, spots in bounded for spot in spots if spot.step.rate == build.limit]
    layers: list[Layer] = []
    for build, spots in curves:
        style = SERIES_STYLES[build.place % len(SERIES_STYLES)]
        met, missed = ([s[1:] for s in spots if (s.step.fate == "met") == is_met] for is_met in (True, False))
        layers += [Line(style, [spot[1:] for spot in spots], build.name), Dots(f"large {style}", met, radius_px=4)]
        layers.append(Dots(f"hollow {style}", missed, radius_px=4))
    layers.append(Dots("ring ink", [spot[1:] for spot in limits], "the objectives' limit", 9))
    layers.append(Words("", list(_labels([*limits, *(everywhere if len(builds) == 1 else ())], x, y))))
    note += f" Numbers are {everywhere[0].step.unit}. A hollow point missed the objectives."
    note += " A curve with no ring ended before it reached their limit." if len(limits) < len(curves) else ""
    return Chart(name, title, x, y, layers, 320, "tokens a second for each user (median)", note=note)


def _labels(spots: list[_Spot], x: scales.Scale, y: scales.Scale) -> Iterator[tuple[float, float, str]]:
    """Names each point's load, unless an earlier name is in the way."""
    placed: list[_Spot] = []
    for spot in spots:
        if all(abs(spot.x - at.x) > _APART_X * x.high or abs(spot.y - at.y) > _APART_Y * y.high for at in placed):
            placed.append(spot)
            yield spot.x + 0.008 * x.high, spot.y + 0.035 * y.high, f"{spot.step.rate:,g}"
