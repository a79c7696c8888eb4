"""Signals for a session whose normal end is Ctrl-C."""

import time

from firedamp.runner.interrupts import Interrupts

_SAME_SIGNAL_S = 0.5  # wrappers such as `timeout` signal both the process and its group


class SessionInterrupts(Interrupts):
    """Once it is `expected`, the first signal only sets `left`, and it takes another to cut the run short."""

    def __init__(self) -> None:
        super().__init__()
        self.expected = False
        self.left = False
        self._left_at = 0.0

    def _note(self, number: int, frame: object) -> None:
        if self.expected and not self.left:
            self.left, self._left_at = True, time.monotonic()
        elif not self.left or time.monotonic() - self._left_at > _SAME_SIGNAL_S:
            super()._note(number, frame)
