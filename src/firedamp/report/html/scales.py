"""The scales of the charts. Leather's own have no logarithm, and widen their domain to suit their ticks."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import leather

from firedamp.spec.text import plain

_ROUND_SECONDS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)


@dataclass
class Scale(leather.Scale):  # type: ignore[misc]
    low: float
    high: float
    choices: Sequence[Sequence[float]]  # of ticks, from the most to the fewest
    label: Callable[[float], str]
    log: bool = False

    def share(self, value: float) -> float:
        """How far along the axis a value lies. One beyond it is held at its end."""
        value = min(max(value, self.low), self.high)
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def contains(self, value: float) -> bool:
        return True

    def project(self, value: float, range_min: float, range_max: float) -> float:
        return round(range_min + (range_max - range_min) * self.share(value), 1)

    def format_tick(self, value: float, i: int, count: int) -> str:
        return plain(self.label(value))

    def at_most(self, count: int) -> list[float]:
        return list(next((ticks for ticks in self.choices if len(ticks) <= count), self.choices[-1]))


def short(value: float) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if value >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def short_s(value: float) -> str:
    return f"{value * 1000:.3g} ms" if 0 < value < 1 else f"{short(value)} s"


def _multiples(high: float, steps: Iterable[float]) -> list[list[float]]:
    return [[step * at for at in range(int(high / step + 1e-9) + 1)] for step in steps if high / 20 <= step <= high]


def _round_numbers(low: float, high: float, firsts: Sequence[int] = (1, 2, 5)) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [
        value for power, first in itertools.product(powers, firsts) if low <= (value := first * 10.0**power) <= high
    ]


def linear(highest: float, label: Callable[[float], str] = short) -> Scale:
    """Makes a scale from zero, with a little room above."""
    high = 1.06 * highest or 1.0
    return Scale(0, high, _multiples(high, _round_numbers(high / 20, high)), label)


def logarithmic(values: Iterable[float], label: Callable[[float], str] = short, room: float = 1.7) -> Scale:
    positive = [value for value in values if value > 0] or [1.0]
    low, high = min(positive) / room, max(positive) * room
    decades = _round_numbers(low, high, (1,))
    choices = [_round_numbers(low, high), decades, decades[::2], decades[::4]]
    return Scale(low, high, [ticks for ticks in choices if ticks], label, log=True)


def clock(length_s: float) -> Scale:
    unit_s, unit = (1, "s") if length_s <= 240 else (60, "min") if length_s <= 4 * 3600 else (3600, "h")
    days = (86400 * days for days in _round_numbers(1, 1 + length_s / 86400))
    choices = _multiples(length_s, [*_ROUND_SECONDS, *days]) or [[0.0]]
    return Scale(0, length_s, choices, lambda at_s: f"{at_s / unit_s:g} {unit}")


def lanes(names: Sequence[str]) -> Scale:
    """Makes a scale of names. Name `at` stands at `-at - 1`, so that they read from the top down."""
    places = [-1.0 - at for at in range(len(names))]
    return Scale(-len(names) - 0.6, -0.4, [places], lambda place: names[round(-place) - 1])
