"""How `watch` keeps its watch."""

from msgspec import Struct


class WatchOptions(Struct, frozen=True, kw_only=True):
    duration_s: float | None = None
    tokens_per_hour: int | None = None
    rotate_s: float = 3600.0
    keep: int = 48  # run folders without findings
    long_every_s: float = 3600.0
    read_every_s: float = 30.0
