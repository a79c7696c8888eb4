"""Judges a run or a search from its stored rows. A run's own result comes from here too, so the two can't differ."""

import contextlib
from collections.abc import Callable, Iterator

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from firedamp.judge.capacity.conclusion import conclude
from firedamp.judge.capacity.step_result import StepResult, read_step
from firedamp.judge.check import absent, next_steps
from firedamp.judge.columns import Columns
from firedamp.judge.compare.entries import run_entry, search_entry
from firedamp.judge.floor import lowered
from firedamp.judge.inference import with_inferred
from firedamp.judge.outcomes import Judged, judge, with_final_floor
from firedamp.judge.saved_findings import stored_outcomes, with_saved_findings
from firedamp.judge.tally import Tally
from firedamp.judge.verdict import summarise
from firedamp.record.capacity import Capacity
from firedamp.record.comparison import Entry
from firedamp.record.folder import RunFolder, write_json
from firedamp.record.kept import KeptFile, KeptFindings
from firedamp.record.manifest import Manifest
from firedamp.record.rows import SCHEMA
from firedamp.record.search_folder import SearchFolder
from firedamp.record.store import Location
from firedamp.record.summary import Finding, Summary
from firedamp.record.unfinished import Unfinished
from firedamp.report.files import write_reports
from firedamp.report.html.run import RunPage
from firedamp.report.html.search import search_page
from firedamp.spec.errors import InputError


def judge_folder(folder: RunFolder, *, with_answers: bool = False) -> Summary:
    """Rewrites `summary.json` and the reports, and leaves the rows as they are."""
    manifest, page = manifest_as_learnt(folder), RunPage()
    summary = _summarise(folder, manifest, page.count)
    with contextlib.suppress(OSError):  # this machine still has its copy
        KeptFile(folder.path, manifest.nonce).send_to_store()
    try:
        write_json(folder.summary, summary)
    except OSError as error:
        raise Unfinished(f"cannot write {folder.summary}: {error.strerror}", folder.path, summary) from None
    again = (judged.rows for judged in _judged(folder, manifest))
    write_reports(
        folder.path,
        summary,
        manifest.labels,
        lambda: page.render(folder, summary, manifest, again, with_answers=with_answers),
    )
    return summary


def manifest_as_learnt(folder: RunFolder) -> Manifest:
    manifest = folder.read_manifest()
    if manifest.ended_at is None:
        # A run that was killed never stored what it had learnt of the floor.
        for rows in folder.rows():
            manifest = replace(manifest, calibration=lowered(manifest.calibration, Columns(rows, manifest)))
    return manifest if manifest.inferred else with_inferred(manifest, folder.rows())


def _judged(folder: RunFolder, manifest: Manifest) -> Iterator[Judged]:
    for rows in folder.rows():
        yield judge(rows if manifest.ended_at else with_final_floor(rows, manifest), manifest)


def _summarise(folder: RunFolder, manifest: Manifest, also: Callable[[Columns], None] | None = None) -> Summary:
    tally, kept = Tally(), KeptFile(folder.path, manifest.nonce).read()
    stored: dict[str, str] = {}
    for judged in _judged(folder, manifest):
        tally.merge(Tally.of(judged, manifest))
        stored |= stored_outcomes(kept, judged.rows)
        if also:
            also(Columns(judged.rows, manifest))
    found = tally.outcomes.total()
    if manifest.requests is not None and found != manifest.requests:
        # A lost part may have held the one forbidden answer.
        manifest = replace(manifest, stopped=f"its folder holds {found:,} rows of the {manifest.requests:,} written")
    if absent(manifest):
        kept = replace(kept, findings=kept.findings + _plugins_failures(folder, kept))
    return with_saved_findings(summarise(tally, manifest, folder.read_journal()), kept, stored, manifest)


def _plugins_failures(folder: RunFolder, kept: KeptFindings) -> list[Finding]:
    """Returns the failing findings in `summary.json` that no loaded check can give again, and that were not kept."""
    try:
        earlier = msgspec.json.decode(folder.summary.read_bytes(), type=Summary).findings
    except FileNotFoundError:
        return []
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read {folder.summary}: {error}; give --plugin to judge the run without it") from None
    known = {*next_steps(), *(found.kind for found in kept.findings)}
    return [found for found in earlier if found.severity == "fail" and found.kind not in known]


def summary_of_rows(folder: RunFolder) -> Summary:
    return _summarise(folder, manifest_as_learnt(folder))


def read_stored_step(folder: RunFolder, summary: Summary, *, stopped_early: bool) -> StepResult:
    manifest = manifest_as_learnt(folder)
    rows, crashed = judge(pa.concat_tables([SCHEMA.empty_table(), *folder.rows()]), manifest)
    entries = folder.read_journal()
    return read_step(
        folder.path.name, Columns(rows, manifest), summary, entries, stopped_early=stopped_early, crashed=crashed
    )


def judge_search(folder: SearchFolder, *, with_answers: bool = False) -> Capacity:
    """Rewrites `capacity.json`, each step's summary, and the reports of all."""
    try:
        capacity = _capacity(folder, lambda step: judge_folder(step, with_answers=with_answers))
    except Unfinished as error:  # a step's verdict is not the search's
        raise Unfinished(str(error), folder.path, capacity_of_rows(folder)) from None
    write_search(folder, capacity)
    return capacity


def write_search(folder: SearchFolder, capacity: Capacity) -> None:
    folder.write(capacity)
    try:
        first, last = (folder.step(capacity.curve[at].folder).read_manifest() for at in (0, -1))
    except InputError as error:
        raise Unfinished(str(error), folder.path, capacity) from None
    write_reports(folder.path, capacity, first.labels, lambda: search_page(capacity, first, last))


def _capacity(folder: SearchFolder, summary_of: Callable[[RunFolder], Summary]) -> Capacity:
    course = folder.read_history()
    steps = {name: folder.step(name) for name in course.steps}
    readings = [
        read_stored_step(step, summary_of(step), stopped_early=name in course.stopped_early)
        for name, step in steps.items()
    ]
    return conclude(readings, course)


def capacity_of_rows(folder: SearchFolder) -> Capacity:
    return _capacity(folder, summary_of_rows)


def read_entry(path: Location) -> Entry:
    """For `compare`, which trusts no stored verdict and writes nothing."""
    if (search := SearchFolder(path)).exists():
        capacity = capacity_of_rows(search)
        return search_entry(str(path), capacity, search.step(capacity.course.steps[0]).read_manifest())
    folder = RunFolder(path)
    manifest = manifest_as_learnt(folder)
    parts = (Columns(judge(rows, manifest).rows, manifest) for rows in folder.rows())
    return run_entry(str(path), summary_of_rows(folder), manifest, parts)
