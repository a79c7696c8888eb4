"""Keeps a hunt's progress in its run's manifest, from where `--resume` takes it up."""

import math
from typing import Any

from msgspec.structs import replace

from firedamp.record.hunt import Hunt
from firedamp.runner.load import Load

_SAVE_EVERY_S = 5.0


class HuntState:
    def __init__(self, load: Load) -> None:
        self._load, self._pool = load, load.worker_pool
        self._saved_s = self._pool.timeline.clock_s
        self._began_s = self._saved_s - self.hunt.spent_s

    @property
    def hunt(self) -> Hunt:
        assert self._pool.manifest.hunt
        return self._pool.manifest.hunt

    @property
    def spent_s(self) -> float:
        return self._pool.timeline.clock_s - self._began_s

    @property
    def ends_s(self) -> float:
        """When the search is over, on the run's clock."""
        return self._began_s + self.hunt.duration_s

    @property
    def has_enough(self) -> bool:
        """Only findings that came back in replays count, since any other gives no script."""
        return sum(found.rates.played.hits > 0 for found in self.hunt.findings) >= (self.hunt.max_findings or math.inf)

    @property
    def is_over(self) -> bool:
        return self.spent_s >= self.hunt.duration_s or self.has_enough

    def update(self, **changes: Any) -> None:
        self._pool.manifest = replace(self._pool.manifest, hunt=replace(self.hunt, spent_s=self.spent_s, **changes))

    def save(self) -> None:
        self.update()
        self._load.save_manifest()
        self._saved_s = self._pool.timeline.clock_s

    def save_now_and_then(self) -> None:
        if self._pool.timeline.clock_s >= self._saved_s + _SAVE_EVERY_S:
            self.save()
