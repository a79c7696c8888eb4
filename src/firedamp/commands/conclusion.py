"""Ends a run: brings its folder up to date, and judges it."""

import contextlib
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import pyarrow as pa
from msgspec.structs import replace

from firedamp.judge.inference import Inference
from firedamp.judge.outcomes import judge, with_final_floor
from firedamp.record.findings_file import FindingsFile
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.record.store import Location, describe_os_error
from firedamp.record.summary import Summary
from firedamp.record.unfinished import Unfinished
from firedamp.report.stored import Fold, judge_folder, summary_of_rows
from firedamp.runner.events import Watcher
from firedamp.spec.errors import InputError


class Result(NamedTuple):
    summary: Summary
    folder: Location


def conclude(manifest: Manifest, folder: RunFolder, watcher: Watcher, *folds: Fold) -> Summary:
    """Brings the stored judgement up to what the run has learnt, and only then marks the run as ended."""
    cause = f"The run was cut short: {manifest.stopped}. Then it could not" if manifest.stopped else "The run could not"
    try:
        _end(manifest, folder, watcher)
        FindingsFile(folder.path, manifest.nonce).release()
        summary = judge_folder(folder, *folds)
    except (OSError, InputError) as error:
        words = describe_os_error(error) if isinstance(error, OSError) else error
        advice = "Once that is mended, `firedamp report` reads what was written"
        result = _as_it_is(folder)
        message = f"{cause} finish its folder: {words}. {'' if result else _what_is_kept(manifest, folder)}{advice}"
        raise Unfinished(message, folder.path, result, failed=folder.holds_failure) from None
    if _lacks_failure(summary, folder):
        message = f"{cause} store a failing finding that it showed, so its folder's result lacks that finding"
        raise Unfinished(message, folder.path, failed=True)
    watcher.ended(summary, folder.path)
    return summary


def _end(manifest: Manifest, folder: RunFolder, watcher: Watcher) -> None:
    with contextlib.suppress(OSError):  # the store may be back
        folder.check_held()
    folder.send_journal()
    if manifest.stopped and folder.has_segments():  # its rows are judged as those of a run that was killed
        folder.write_manifest(manifest)
        return
    inference, requests = Inference(manifest), 0
    for rows in folder.rows():
        inference.count(rows)
        requests += len(rows)
    manifest = inference.manifest()
    folder.revise(partial(_revised, manifest, watcher))
    requests = max(folder.rows_written, requests)  # so that a part that has gone is missed
    folder.write_manifest(replace(manifest, ended_at=datetime.now(UTC), requests=requests))


def _revised(manifest: Manifest, watcher: Watcher, rows: pa.Table) -> pa.Table | None:
    final = judge(with_final_floor(rows, manifest), manifest).rows
    before, after = (part["outcome"].to_pylist().count("forbidden") for part in (rows, final))
    if after < before:
        watcher.say(f"Withdrawn: too_fast on {before - after:,} request(s), since the floor has come down.")
    return None if final.equals(rows) else final


def _what_is_kept(manifest: Manifest, folder: RunFolder) -> str:
    """Names the failing findings in a sentence, for a run whose folder can't be read."""
    with contextlib.suppress(OSError, InputError):
        if folder.holds_failure and (findings := FindingsFile(folder.path, manifest.nonce).read_local().findings):
            return f"It had found {', '.join(found.kind for found in findings)}. "
    return ""


def _lacks_failure(summary: Summary, folder: RunFolder) -> bool:
    """Whether the run saw a failure that not even its reserved file could take."""
    return folder.holds_failure and summary.verdict != "fail"


def _as_it_is(folder: RunFolder) -> Summary | None:
    with contextlib.suppress(OSError, InputError):
        summary = summary_of_rows(folder)
        return None if _lacks_failure(summary, folder) else summary
    return None
