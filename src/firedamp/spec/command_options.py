"""The settings that only `capacity`, `watch` or `locust` has."""

from typing import Literal

from msgspec import Struct

from firedamp.spec.errors import InputError

MOST_STEPS = 99
Unit = Literal["requests/s", "sessions", "users"]  # of a step's load


class Search(Struct, frozen=True, kw_only=True):
    first_rate: float | None = None  # by default the scenario's own
    max_rate: float = 10_000.0
    step_s: float = 30.0  # that are measured
    warm_up_s: float | None = None  # by default a quarter of that
    precision: float = 0.05  # the search ends when a rate that missed is this near to one that met
    max_steps: int = 20
    counts_sessions: bool = False  # the rates are then numbers of live sessions
    draws_curve: bool = False  # and with no sessions, the rates are numbers of requests kept open

    def __post_init__(self) -> None:
        if (self.first_rate or 0) > self.max_rate:
            most = f"--max-{self.flag}, which is {self.max_rate:g}"
            raise InputError(f"--{self.flag} is the first {self.flag}, and can be at most {most}")
        if not 0.01 <= self.precision <= 1:
            raise InputError("--precision must be between 1% and 100%")
        if self.max_steps > MOST_STEPS:
            raise InputError(f"--max-steps can be at most {MOST_STEPS}")

    @property
    def is_closed_loop(self) -> bool:
        return self.counts_sessions or self.draws_curve

    @property
    def unit(self) -> Unit:
        return "sessions" if self.counts_sessions else "users" if self.draws_curve else "requests/s"

    @property
    def flag(self) -> str:
        """The name of the flag that sets the first step's load."""
        return "concurrency" if self.is_closed_loop else "rate"

    def load(self, rate: float) -> str:
        return load_words(rate, self.unit)


def load_words(rate: float, unit: Unit) -> str:
    return f"{rate:,g}/s" if unit == "requests/s" else f"{rate:,.0f} {unit[:-1] if rate == 1 else unit}"


class WatchOptions(Struct, frozen=True, kw_only=True):
    duration_s: float | None = None
    tokens_per_hour: int | None = None
    rotate_s: float = 3600.0
    keep: int = 48  # run folders without findings
    long_every_s: float = 3600.0
    read_every_s: float = 30.0


class LocustOptions(Struct, frozen=True, kw_only=True):
    """How `firedamp locust` starts Locust. The number of users and the run time are a scenario's overrides."""

    headless: bool = False
    spawn_rate: float | None = None  # users a second; with none, all start at once
    web_host: str = "127.0.0.1"
    web_port: int = 8089
