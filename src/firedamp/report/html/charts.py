"""Charts, which Leather lays out and draws as SVG.

A chart is drawn twice, for a wide page and a narrow one, since scaling one would scale its type. A layer names a
class of `style.css`, which holds every colour.
"""

import xml.etree.ElementTree as ET
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import leather
from markupsafe import Markup

from firedamp.report.html.scales import Scale
from firedamp.spec.text import plain

_WIDE_PX, _NARROW_PX = 880, 368
_X_TICK_PX, _Y_TICK_PX = 70, 30
_KEY_PX = 18  # that Leather sets aside above a chart of several layers; ours have their key in the page
SERIES_STYLES = [f"series-{at}" for at in range(6)]
Rows = Sequence[Sequence[Any]]


class _Canvas(NamedTuple):
    width: float
    height: float
    x: Scale
    y: Scale

    def place(self, x: float, y: float) -> tuple[float, float]:
        return self.x.project(x, 0, self.width), self.y.project(y, self.height, 0)


@dataclass
class Layer(leather.Shape):  # type: ignore[misc]
    """Each row begins with x and y."""

    style: str
    rows: Rows
    name: str = ""  # in the key

    def validate_series(self, series: leather.Series) -> None:
        """Any rows of numbers will do."""

    def legend_to_svg(self, series: leather.Series, palette: object) -> list[ET.Element]:
        return []

    def to_svg(self, width: float, height: float, x: Scale, y: Scale, series: leather.Series, _: object) -> ET.Element:
        group = ET.Element("g", {"class": f"{self.symbol} {self.style}"})
        group.extend(self.elements(_Canvas(width, height, x, y), series))
        return group

    def elements(self, canvas: _Canvas, series: leather.Series) -> Iterator[ET.Element]:
        raise NotImplementedError

    @property
    def symbol(self) -> str:
        return type(self).__name__.lower()


@dataclass
class Dots(Layer):
    radius_px: float = 3.2

    def elements(self, canvas: _Canvas, series: leather.Series) -> Iterator[ET.Element]:
        yield from leather.Dots("gray", self.radius_px).to_svg(*canvas, series, None)


class Line(Layer):
    def elements(self, canvas: _Canvas, series: leather.Series) -> Iterator[ET.Element]:
        yield from leather.Line("gray").to_svg(*canvas, series, None)


class Area(Line):
    """A line that the style fills."""


class Crosses(Layer):
    """Rows of x, y and a tooltip."""

    def elements(self, canvas: _Canvas, series: leather.Series) -> Iterator[ET.Element]:
        for x, y, tip in self.rows:
            yield _with_tip(ET.Element("path", d="M{} {}m-4-4l8 8m0-8l-8 8".format(*canvas.place(x, y))), tip, canvas)


class Boxes(Layer):
    """Rows of one corner's x and y, the opposite corner's, and a tooltip."""

    def elements(self, canvas: _Canvas, series: leather.Series) -> Iterator[ET.Element]:
        for x0, y0, x1, y1, tip in self.rows:
            (left, bottom), (right, top) = canvas.place(x0, y0), canvas.place(x1, y1)
            outline = f"M{left} {bottom}H{max(right, left + 1):.1f}V{top}H{left}z"
            yield _with_tip(ET.Element("path", d=outline), tip, canvas)


class Rules(Layer):
    """Upright lines with their words along them: rows of x, the y at which the words begin, and the words."""

    def elements(self, canvas: _Canvas, series: leather.Series) -> Iterator[ET.Element]:
        for x, y, words in self.rows:
            left, top = canvas.place(x, y)
            yield ET.Element("path", d=f"M{left} 0V{canvas.height:.1f}")
            yield _text(words, "start", transform=f"translate({left - 4:.1f} {top - 4:.1f})rotate(-90)")


class Words(Layer):
    """Rows of x, y and words, which run from there towards the wider side."""

    def elements(self, canvas: _Canvas, series: leather.Series) -> Iterator[ET.Element]:
        for x, y, words in self.rows:
            left, top = canvas.place(x, y)
            overruns = left + 7 * len(words) > canvas.width
            yield _text(
                words, "end" if overruns else "start", x=f"{canvas.width if overruns else left:.1f}", y=str(top)
            )


def _text(words: str, anchor: str, **attributes: str) -> ET.Element:
    text = ET.Element("text", {"text-anchor": anchor, **attributes})
    text.text = plain(words)
    return text


def _with_tip(element: ET.Element, tip: str, canvas: _Canvas) -> ET.Element:
    if tip and canvas.width > _NARROW_PX:  # a phone has no pointer
        ET.SubElement(element, "title").text = plain(tip)
    return element


class _FixedWidthAxis(leather.Axis):  # type: ignore[misc]
    """Of a fixed width, so that charts above one another share their x."""

    def __init__(self, ticks: list[float], width_px: int) -> None:
        super().__init__(ticks)
        self._width_px = width_px

    def estimate_label_margin(self, scale: Scale, orient: str) -> int:
        return self._width_px


@dataclass
class Chart:
    name: str  # its id in the page
    title: str
    x: Scale
    y: Scale
    layers: Sequence[Layer]
    height_px: int = 130
    x_title: str | None = None
    labels_px: int = 52
    note: str = ""

    def __post_init__(self) -> None:
        self.layers = [layer for layer in self.layers if layer.rows]
        self.drawn = {"wide": self._svg(_WIDE_PX), "narrow": self._svg(_NARROW_PX)}

    @property
    def key(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.name]

    def _svg(self, width_px: int) -> Markup:
        chart = leather.Chart()
        chart.set_x_scale(self.x)
        chart.set_y_scale(self.y)
        chart.add_x_axis(self.x.at_most((width_px - self.labels_px) // _X_TICK_PX + 1), name=self.x_title)
        chart.set_y_axis(_FixedWidthAxis(self.y.at_most(self.height_px // _Y_TICK_PX), self.labels_px))
        # The empty layers make every chart one of several, with or without data.
        for layer in *self.layers, Words("", []), Words("", []):
            chart.add_series(leather.Series(layer.rows or [(0, 0)]), layer)
        # Leather's margins are a share of the width, and the view leaves most of them out.
        outer_px = (width_px - 16) / (1 - 2 * leather.theme.margin)
        margin_px = outer_px * leather.theme.margin
        drawing = chart.to_svg_group(outer_px, self.height_px + _KEY_PX + 2 * margin_px)
        view = f"{int(margin_px)} {int(margin_px) + _KEY_PX - 8} {width_px} {self.height_px + 10}"
        svg = ET.Element("svg", {"viewBox": view, "role": "img", "aria-label": plain(self.title)})
        svg.extend(drawing[1:])  # without its background
        return Markup(ET.tostring(svg, encoding="unicode"))
