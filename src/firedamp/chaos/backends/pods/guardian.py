"""The guardian in the cluster: restores each workload whose run's heartbeat has stopped."""

import time
from collections.abc import Callable

from firedamp.chaos.backends.pods import cluster_journal, scaling
from firedamp.chaos.backends.pods.api import ClusterError
from firedamp.record.journal import ScaledWorkload
from firedamp.spec.pods import ClusterNamespace

_POLL_S = 2.0


class Guardian:
    def __init__(self, place: ClusterNamespace, say: Callable[[str], None], dead_after_s: float = 20.0) -> None:
        self._place = place
        self._say = say
        self._dead_after_s = dead_after_s
        self._seen_at: dict[cluster_journal.JournalledScale, float] = {}

    def _restore(self, scale: ScaledWorkload) -> bool:
        try:
            restored = scaling.restore(self._place, scale)
        except ClusterError as error:
            self._say(f"STILL DOWN: {scale.workload}: {error}. By hand: {scaling.by_hand(self._place, scale)}")
            return False
        self._say(
            f"{scale.workload}, after {scale.by}: {'undone' if restored else 'left as somebody has since set it'}"
        )
        return True

    def _restore_all(self, entries: list[cluster_journal.JournalledScale]) -> bool:
        return sum(self._restore(entry.scale) for entry in entries) == len(entries)

    def poll(self) -> bool:
        """Restores the workloads of dead runs, and returns whether every one of those undos worked."""
        held, now = cluster_journal.entries(self._place), time.monotonic()
        self._seen_at = {entry: self._seen_at.get(entry, now) for entry in held}
        return self._restore_all([entry for entry, at in self._seen_at.items() if now - at >= self._dead_after_s])

    def once(self) -> bool:
        """Restores what dead runs have left, waiting only as long as it takes to tell a dead run from a living one."""
        self.poll()
        if not self._seen_at:
            self._say("Nothing is left to undo.")
            return True
        time.sleep(self._dead_after_s)
        return self.poll()

    def close(self) -> bool:
        """Restores everything, of living runs too."""
        done = (
            "Closed the"
            if cluster_journal.close(self._place)
            else "Nothing was closed: this account finds and may make no"
        )
        self._say(f"{done} journal {self._place.journal} in {self._place}.")
        return self._restore_all(cluster_journal.entries(self._place))

    def run_forever(self) -> None:
        self.poll()  # a wrong context or a missing permission ends it at once
        self._say(f"Guarding the journal {self._place.journal} in {self._place}.")
        while True:
            time.sleep(_POLL_S)
            try:
                self.poll()
            except ClusterError as error:
                self._seen_at.clear()  # a run that can't reach the cluster either must not be taken for dead
                self._say(str(error))
