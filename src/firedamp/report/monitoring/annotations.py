"""Marks a run's faults and findings in Grafana, from a thread that the run never waits for.

An annotation is made of our own names and numbers. A finding's message is left out, since it may quote the target.
"""

import contextlib
import html
import queue
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.record.store import Location
from firedamp.record.summary import Finding, Summary
from firedamp.report.monitoring.grafana import Grafana, GrafanaError
from firedamp.report.monitoring.metrics import fault_kind
from firedamp.runner.events import RunStatus, Watcher
from firedamp.spec.errors import InputError

MOST_QUEUED = 256
_LAST_WAIT_S = 2.0  # once the command's work is done
_REQUESTS_NAMED = 3


class _Note(NamedTuple):
    text: str
    tags: list[str]
    from_s: float
    to_s: float
    opens: bool = False  # a later note with the same text and start gives it its end


class Annotator(Watcher):
    def __init__(self, grafana: Grafana, user: Watcher) -> None:
        self._grafana, self._user = grafana, user
        self._queue: queue.Queue[_Note | None] = queue.Queue(MOST_QUEUED)
        self._trouble = ""
        self._told = self._abandoned = False
        self._run = ""
        self._under_way: dict[str, _Note] = {}
        self._marked: set[str | tuple[str, str]] = set()  # this run's faults and findings
        self._too_fast_at: float | None = None
        self._sender = threading.Thread(target=self._keep_sending, name="grafana", daemon=True)
        self._sender.start()

    def began(self, manifest: Manifest, folder: Location) -> None:
        self._follow([])
        self._run, self._marked, self._too_fast_at = folder.name, set(), None

    def pulse(self, pulse: RunStatus) -> None:
        self._follow(pulse.faults)

    def update(self, step: str, clock_s: float, outcomes: Mapping[str, int], in_flight: int, faults: list[str]) -> None:
        self._tell()

    def found(self, finding: Finding) -> None:
        if finding.kind == "too_fast":  # a new calibration may yet withdraw it
            self._too_fast_at = self._too_fast_at or time.time()
        else:
            self._mark(finding, time.time())

    def ended(self, summary: Summary, folder: Location) -> None:
        self._follow([])
        for finding in summary.findings:
            self._mark(finding, (finding.kind == "too_fast" and self._too_fast_at) or time.time())
        # A fault may come and go between two pulses.
        try:
            entries = RunFolder(folder).read_journal() if summary.faults else []
        except InputError as error:
            entries, self._trouble = [], self._trouble or str(error)
        last_at = {entry.fault: entry.at.timestamp() for entry in entries}
        for entry in entries:
            if entry.event == "injecting" and entry.fault not in self._marked:
                self._put(self._fault(entry.fault, entry.at.timestamp())._replace(to_s=last_at[entry.fault]))

    def close(self) -> None:
        self._follow([])
        give_up_at = time.monotonic() + _LAST_WAIT_S
        with contextlib.suppress(queue.Full, KeyboardInterrupt):
            self._queue.put(None, timeout=_LAST_WAIT_S)
            self._sender.join(give_up_at - time.monotonic())
        self._abandoned = True
        if self._sender.is_alive():
            self._fall_behind()
        self._tell()

    def _fault(self, name: str, at_s: float) -> _Note:
        self._marked.add(name)
        return _Note(f"{name}, until recovery. Run {self._run}.", ["firedamp", "fault", fault_kind(name)], at_s, at_s)

    def _follow(self, faults: list[str]) -> None:
        for name in [name for name in self._under_way if name not in faults]:
            self._put(self._under_way.pop(name)._replace(to_s=time.time()))
        for name in faults:
            if name not in self._under_way:
                self._under_way[name] = self._fault(name, time.time())
                self._put(self._under_way[name]._replace(opens=True))

    def _mark(self, finding: Finding, at_s: float) -> None:
        if (key := (finding.kind, finding.severity)) not in self._marked:
            self._marked.add(key)
            requests = ", ".join(finding.requests[:_REQUESTS_NAMED])
            text = f"{finding.kind} ({finding.severity}){f', first in {requests}' * bool(requests)}. Run {self._run}."
            self._put(_Note(text, ["firedamp", "finding", *key], at_s, at_s))

    def _put(self, note: _Note) -> None:
        try:
            self._queue.put_nowait(note)
        except queue.Full:
            self._fall_behind()

    def _fall_behind(self) -> None:
        self._trouble = self._trouble or f"Grafana at {self._grafana.url} is too slow"

    def _tell(self) -> None:
        """From the run's own thread, which is the only one that a watcher expects."""
        if self._trouble and not self._told:
            self._told = True
            self._user.say(f"Warning: {self._trouble}. Annotations may be missing; the run is not affected.")

    def _keep_sending(self) -> None:
        opened: dict[tuple[str, float], int] = {}
        while (note := self._queue.get()) and not self._abandoned:
            key, text = (note.text, note.from_s), html.escape(note.text)  # Grafana reads it as HTML
            try:
                made = self._grafana.annotate(text, note.tags, note.from_s, note.to_s, opened.pop(key, None))
            except GrafanaError as error:
                self._trouble = self._trouble or str(error)
            else:
                if note.opens:
                    opened[key] = made
