"""Turns Ctrl-C and SIGTERM into a request to stop, so that a run heals and keeps what it has."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    def __init__(self) -> None:
        self.reason: str | None = None
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # A signal that is ignored, as under nohup, stays so; but shells ignore SIGINT for every background job.
            heard = [s for s in _SIGNALS if s == signal.SIGINT or signal.getsignal(s) != signal.SIG_IGN]
            self._before = {number: signal.getsignal(number) for number in heard}
            self.listen()
        return self

    def listen(self) -> None:
        """Call it again after Ray has started, which installs a handler of its own."""
        for number in self._before:
            signal.signal(number, self._note)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ctrl-C must end a question that is put to the user."""
        self.__exit__()
        try:
            yield
        finally:
            self.listen()

    def _note(self, number: int, _: object) -> None:
        self.reason = f"it was interrupted ({signal.Signals(number).name})"

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
