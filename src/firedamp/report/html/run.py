"""A run's page."""

from collections.abc import Iterable

import pyarrow as pa

from firedamp.judge.columns import Columns
from firedamp.record import samples
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.record.summary import Summary
from firedamp.report.html.accuracy import accuracy_map
from firedamp.report.html.evidence import MOST_REQUESTS, request_evidence
from firedamp.report.html.latency import Latency
from firedamp.report.html.leaks import Leaks
from firedamp.report.html.page import render
from firedamp.report.html.scatter import Scatter
from firedamp.report.html.tails import Tails
from firedamp.report.html.timeline import Timeline
from firedamp.report.html.wrong_answers import wrong_answers
from firedamp.spec.errors import InputError


class RunPage:
    """A fold over judged rows, whose size doesn't grow with their number. It never raises while it counts."""

    def __init__(self) -> None:
        self._scatter, self._timeline, self._latency, self._leaks = Scatter(), Timeline(), Latency(), Leaks()
        self._tails = Tails()
        self._error: Exception | None = None

    def count(self, rows: Columns) -> None:
        try:
            for fold in (
                (self._scatter, self._timeline, self._latency, self._tails, self._leaks) if len(rows.rows) else ()
            ):
                fold.count(rows)
        except Exception as error:  # the verdict is counted in the same pass, and must stand
            self._error = error

    def render(
        self, folder: RunFolder, summary: Summary, manifest: Manifest, judged: Iterable[pa.Table], *, with_answers: bool
    ) -> str:
        """Returns the page. Only the requests that findings name are looked up in `judged`."""
        if self._error:
            raise self._error
        entries, known = folder.read_journal(), summary.known_answers
        try:
            kv_use, no_kv_use = samples.read(folder.path, samples.KV_USE), "the run could read none"
        except InputError:
            kv_use, no_kv_use = samples.SCHEMA.empty_table(), "its stored metrics are damaged"
        return render(
            "run.html",
            result=summary,
            manifest=manifest,
            with_answers=with_answers,
            request_evidence=request_evidence(judged, summary.findings, with_answers=with_answers),
            most_requests=MOST_REQUESTS,
            accuracy=accuracy_map(known.cells) if known and known.cells else None,
            wrong_answers=wrong_answers(folder, manifest, known.examples, with_answers=with_answers) if known else [],
            scatter=self._scatter.charts(manifest),
            over_time=self._timeline.charts(entries, kv_use, throughput=not summary.edge),
            kv_missing="" if len(kv_use) else no_kv_use,
            leaks=self._leaks.matrix(),
            latency=self._latency.charts(),
            tails=list(self._tails.charts(manifest.scenario.objectives)),
            lateness=self._timeline.lateness(entries),
        )
