"""Limits the tokens that are spent. A request is charged its prompt and whole output allowance before it is sent."""

import time
from collections import deque
from collections.abc import Callable

HOUR_S = 3600.0


class Budget:
    def __init__(self, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self.spent = 0
        self.exhausted = False

    def spend(self, tokens: int) -> bool:
        self.exhausted |= self._max_tokens is not None and self.spent + tokens > self._max_tokens
        self.spent += 0 if self.exhausted else tokens
        return not self.exhausted


class HourlyBudget(Budget):
    """Allows at most `tokens` in any hour. It outlives runs, so each must begin by clearing `exhausted`."""

    def __init__(self, tokens: int = 0, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(None)
        self.tokens = tokens
        self._clock = clock
        self._charges: deque[tuple[float, int]] = deque()
        self._in_hour = 0

    @property
    def room(self) -> int:
        while self._charges and self._charges[0][0] <= self._clock() - HOUR_S:
            self._in_hour -= self._charges.popleft()[1]
        return self.tokens - self._in_hour

    def spend(self, tokens: int) -> bool:
        self.exhausted |= tokens > self.room
        if not self.exhausted:
            self._charges.append((self._clock(), tokens))
            self._in_hour += tokens
        return not self.exhausted
