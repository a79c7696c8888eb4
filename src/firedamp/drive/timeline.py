"""Keeps the run's clock, and tracks how far its workload has come."""

import time

from firedamp.spec.scenario import Scenario, phase_shares


class Timeline:
    def __init__(self, scenario: Scenario, stands_at_s: float | None = None) -> None:
        """Starts the clock. A resumed run's stands at `stands_at_s` until `start`, so the gap dilutes no rate."""
        self._phases = scenario.phases
        self._shares = phase_shares(scenario.phases)
        self._began_at = time.monotonic()
        self._stands_at_s = stands_at_s
        self.phase_began_s: list[float] = []
        self._sent_before_phase = 0
        self.sent = 0  # requests of the scenario, in overtime too
        self.over = False

    def start(self) -> None:
        self._began_at, self._stands_at_s = time.monotonic() - self.clock_s, None

    @property
    def clock_s(self) -> float:
        return time.monotonic() - self._began_at if self._stands_at_s is None else self._stands_at_s

    @property
    def elapsed_s(self) -> float:
        """The seconds since the workload began."""
        return self.clock_s - self.phase_began_s[0] if self.phase_began_s else 0.0

    def begin_next_phase(self, done_s: float = 0.0, done_requests: int = 0) -> None:
        self.phase_began_s.append(self.clock_s - done_s)
        self._sent_before_phase = self.sent - done_requests

    @property
    def share_done(self) -> float:
        if self.over or not self.phase_began_s:
            return float(self.over)
        at = len(self.phase_began_s) - 1
        phase = self._phases[at]
        by_time = (self.clock_s - self.phase_began_s[at]) / phase.duration_s if phase.duration_s else 0.0
        by_count = (self.sent - self._sent_before_phase) / phase.requests if phase.requests else 0.0
        return sum(self._shares[:at]) + self._shares[at] * min(1.0, max(by_time, by_count))
