"""Judges a run or a search from its stored rows. A run's own result comes from here too, so the two can't differ."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from firedamp.judge.capacity.conclusion import conclude
from firedamp.judge.capacity.step_result import StepResult, read_step
from firedamp.judge.check import absent, next_steps
from firedamp.judge.columns import Columns
from firedamp.judge.compare.entries import RunFigures, run_entry, search_entry
from firedamp.judge.floor import lowered
from firedamp.judge.guard import guarded
from firedamp.judge.inference import with_inferred
from firedamp.judge.latency import LatencyTally
from firedamp.judge.outcomes import Judged, judge, with_final_floor
from firedamp.judge.saved_findings import stored_outcomes, with_saved_findings
from firedamp.judge.tally import Tally
from firedamp.judge.verdict import summarise
from firedamp.record.capacity import Capacity
from firedamp.record.comparison import Entry, build_name
from firedamp.record.findings_file import FindingsFile, SavedFindings
from firedamp.record.folder import RunFolder, write_json
from firedamp.record.manifest import Manifest, Reference
from firedamp.record.rows import SCHEMA
from firedamp.record.search_folder import SearchFolder
from firedamp.record.store import Location, write_whole
from firedamp.record.summary import Finding, Summary
from firedamp.record.unfinished import Unfinished
from firedamp.report.curve_csv import curve_csv
from firedamp.report.html.run import RunPage
from firedamp.report.html.search import search_page
from firedamp.report.junit import junit
from firedamp.report.markdown import markdown
from firedamp.report.words import Result
from firedamp.spec.errors import InputError
from firedamp.spec.text import plain

_log = logging.getLogger(__name__)
Fold = Callable[[Columns], None]  # is given each part of the rows once it has been judged


def judge_folder(folder: RunFolder, *folds: Fold, with_answers: bool = False) -> Summary:
    """Judges a run, and rewrites `summary.json` and the reports. It leaves the rows as they are."""
    manifest, page = manifest_as_learnt(folder), RunPage()
    summary = _summarise(folder, manifest, page.count, *folds)
    with contextlib.suppress(OSError):  # this machine still has its copy
        FindingsFile(folder.path, manifest.nonce).send_to_store()
    try:
        write_json(folder.summary, summary)
    except OSError as error:
        raise Unfinished(f"cannot write {folder.summary}: {error.strerror}", folder.path, summary) from None
    again = (judged.rows for judged in _judged(folder, manifest))
    render = partial(page.render, folder, summary, manifest, again, with_answers=with_answers)
    _write_reports(folder.path, summary, manifest.labels, render)
    return summary


def _write_reports(folder: Location, result: Result, labels: Mapping[str, str], page: Callable[[], str]) -> None:
    """Writes the files that are made to be passed around. None of them may cost a run its verdict."""
    writers = {"junit.xml": lambda: junit(result, labels), "summary.md": lambda: markdown(result, labels)}
    if isinstance(result, Capacity):
        build = build_name(labels, folder.name)
        writers["curve.csv"] = lambda: curve_csv([(build, result.verdict, result.load_only, result.curve)])
    for name, text in (writers | {"report.html": page}).items():
        try:
            write_whole(folder / name, text().encode())
        except Exception as error:
            _log.warning(plain(f"Warning: {folder / name} was not written: {type(error).__name__}: {error}"))
            with contextlib.suppress(OSError):
                (folder / name).unlink()  # an earlier one may give another verdict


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


def _summarise(folder: RunFolder, manifest: Manifest, *folds: Fold) -> Summary:
    tally, kept = Tally(), FindingsFile(folder.path, manifest.nonce).read()
    stored: dict[str, str] = {}
    latency = LatencyTally()  # which the collector, with its small batches, is spared
    for judged in _judged(folder, manifest):
        tally.merge(Tally.of(judged, manifest))
        stored |= stored_outcomes(kept, judged.rows)
        columns = Columns(judged.rows, manifest)
        with guarded("latency", tally.crashed):
            latency.count(columns)
        for fold in folds:
            fold(columns)
    found = tally.outcomes.total()
    if manifest.requests is not None and found != manifest.requests:
        # A lost part may have held the one forbidden answer.
        manifest = replace(manifest, stopped=f"its folder holds {found:,} rows of the {manifest.requests:,} written")
    if absent(manifest):
        kept = replace(kept, findings=kept.findings + _plugins_failures(folder, kept))
    summary = summarise(tally, manifest, folder.read_journal())
    phases_s = {phase.name: phase.useful_throughput.over_s for phase in summary.phases}
    summary = replace(summary, latency=latency.result(summary.useful_throughput.over_s, phases_s))
    return with_saved_findings(summary, kept, stored, manifest)


def _plugins_failures(folder: RunFolder, kept: SavedFindings) -> list[Finding]:
    """Returns the failing findings in `summary.json` that no loaded check can give again, and that were not kept."""
    try:
        earlier = msgspec.json.decode(folder.summary.read_bytes(), type=Summary).findings
    except FileNotFoundError:
        return []
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read {folder.summary}: {error}; give --plugin to judge the run without it") from None
    known = {*next_steps(), *(found.kind for found in kept.findings)}
    return [found for found in earlier if found.severity == "fail" and found.kind not in known]


def summary_of_rows(folder: RunFolder, *folds: Fold) -> Summary:
    """Judges a run, and writes nothing."""
    return _summarise(folder, manifest_as_learnt(folder), *folds)


def step_result(folder: RunFolder, summary: Summary, parts: list[Columns], *, stopped_early: bool) -> StepResult:
    """Reads a capacity step from its summary, and from the judged rows that the summary was made of."""
    rows = pa.concat_tables([SCHEMA.empty_table(), *(part.rows for part in parts)])
    columns = Columns(rows, manifest_as_learnt(folder))
    return read_step(folder.path.name, columns, summary, folder.read_journal(), stopped_early=stopped_early)


def judge_search(folder: SearchFolder, *, with_answers: bool = False) -> Capacity:
    """Rewrites `capacity.json`, each step's summary, and the reports of all."""
    try:
        capacity = capacity_of_rows(folder, partial(judge_folder, with_answers=with_answers))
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
    _write_reports(folder.path, capacity, first.labels, lambda: search_page(capacity, first, last))


def capacity_of_rows(folder: SearchFolder, summary_of: Callable[..., Summary] = summary_of_rows) -> Capacity:
    history, results = folder.read_history(), []
    for name in history.steps:
        step, parts = folder.step(name), list[Columns]()
        summary = summary_of(step, parts.append)
        results.append(step_result(step, summary, parts, stopped_early=name in history.stopped_early))
    return conclude(results, history)


def read_entry(path: Location) -> Entry:
    """Judges a run or a search for `compare`, which trusts no stored verdict and writes nothing."""
    if (search := SearchFolder(path)).exists():
        capacity = capacity_of_rows(search)
        return search_entry(str(path), capacity, search.step(capacity.course.steps[0]).read_manifest())
    folder, figures = RunFolder(path), RunFigures()
    manifest = manifest_as_learnt(folder)
    return run_entry(str(path), _summarise(folder, manifest, figures.count), manifest, figures)


def read_reference(path: Location) -> Reference:
    """Judges a run or a search for `--reference`, and raises unless its answers can be trusted."""
    try:
        search = SearchFolder(path)
        result = capacity_of_rows(search) if search.exists() else summary_of_rows(RunFolder(path))
    except InputError as error:
        raise InputError(f"--reference: {error}") from None
    if any((found.kind, found.severity) == ("corrupt_output", "fail") for found in result.findings):
        raise InputError(f"--reference {path}: that run itself failed on corrupt_output; give one that you trust")
    if not ((known := result.known_answers) and known.cells):
        raise InputError(f"--reference {path}: that run has no checked answers; its report says why, under Not covered")
    # Only its name, since reports are passed around.
    return Reference((path.resolve() if isinstance(path, Path) else path).name, known.tasks, known.cells)
