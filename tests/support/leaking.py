"""A mock that begins to leak just as something else goes wrong."""

import threading

from support.mock import SILENCE, Mock, delta, says, stream, workload


class Leaking(Mock):
    """Calls `harm` at one request of the workload, and leaks in that answer and so many after it."""

    def __init__(self, harm, at, leaks, *, finishes=True, early=()):
        super().__init__(workload(self._reply), prefill_s_per_token=1e-5)
        self._harm, self._at, self._leaks, self._finishes, self._early = harm, at, leaks, finishes, early
        self._turn, self._count, self.leaked = threading.Lock(), 0, []

    def _reply(self, request):
        with self._turn:
            self._count += 1
            if self._count == self._at:
                self._harm()
            if not (self._at <= self._count < self._at + self._leaks or self._count in self._early):
                return None
            self.leaked.append(request.id)
        text = f"private words {self.requests[0].code}"
        return says(text) if self._finishes else stream(delta(text), SILENCE)
