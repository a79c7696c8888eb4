"""Seeded choices for drawing episodes."""

import math
from collections.abc import Sequence
from typing import TypeVar

from firedamp.traffic.draws import draws

T = TypeVar("T")


class Dice:
    def __init__(self, *key: object) -> None:
        self._source = draws(*key)

    def chance(self, share: float) -> bool:
        return next(self._source) < share

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * next(self._source)

    def scale(self, low: float, high: float) -> float:
        """Draws evenly among orders of magnitude."""
        return math.exp(self.between(math.log(low), math.log(max(low, high))))

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[int(self.between(0, len(choices)))]
