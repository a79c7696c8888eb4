"""A fair sample of a run's values, of bounded size. A short run is kept whole."""

import numpy as np

from firedamp.judge.columns import Floats

MOST_KEPT = 400_000


class Reservoir:
    """Each value is kept with the same chance, which halves whenever too many are. The draws are seeded."""

    def __init__(self) -> None:
        self.seen = 0
        self._kept: Floats = np.empty((0, 2))
        self._chance = 1.0
        self._random = np.random.default_rng(0)

    def add(self, at_s: Floats, values: Floats) -> None:
        """Leaves out values that are NaN."""
        pairs = np.column_stack([at_s, values])[~np.isnan(values)]
        self.seen += len(pairs)
        self._kept = np.concatenate([self._kept, pairs[self._random.random(len(pairs)) < self._chance]])
        while len(self._kept) > MOST_KEPT:
            self._kept, self._chance = self._kept[self._random.random(len(self._kept)) < 0.5], self._chance / 2

    def in_order(self) -> tuple[Floats, Floats]:
        """The times, and the values."""
        at_s, values = self._kept[np.argsort(self._kept[:, 0], kind="stable")].T
        return at_s, values
