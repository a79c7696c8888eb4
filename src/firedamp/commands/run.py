"""Takes a run through its steps."""

import contextlib
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import uvloop
from msgspec.structs import replace

from firedamp.chaos.access import all_steps, check_changes
from firedamp.chaos.healing import guarded, locked
from firedamp.chaos.health import NodeHealth
from firedamp.chaos.plan_checks import check_nodes, check_plan
from firedamp.cluster.hosting import check_reachable, default_workers, hosting, is_cluster, joined
from firedamp.commands.check.survey import describe_audit, survey
from firedamp.commands.monitoring import observed
from firedamp.commands.plan import describe
from firedamp.drive.budget import Budget
from firedamp.drive.hosts import Host
from firedamp.drive.timeline import Timeline
from firedamp.drive.worker_pool import WorkerPool
from firedamp.experiments.reuse_plan import plan_reuse_audits
from firedamp.judge.inference import Inference
from firedamp.judge.outcomes import judge, with_final_floor
from firedamp.record.folder import RunFolder
from firedamp.record.kept import KeptFile
from firedamp.record.manifest import Manifest
from firedamp.record.rows import to_table
from firedamp.record.store import Location, trouble
from firedamp.record.summary import Summary
from firedamp.record.unfinished import Unfinished
from firedamp.report.stored import judge_folder, summary_of_rows
from firedamp.runner import consent
from firedamp.runner.events import Watcher
from firedamp.runner.file_limit import check_file_limit
from firedamp.runner.first_probes import Prober
from firedamp.runner.interrupts import Interrupts
from firedamp.runner.load import Load
from firedamp.runner.options import Options
from firedamp.runner.preparation import Prepared, prepare, read_files
from firedamp.runner.targets import is_lab, open_target
from firedamp.spec.errors import InputError


class Result(NamedTuple):
    summary: Summary
    folder: Location


def run_new(options: Options) -> Result:
    files = read_files(options)
    name = files.scenario.name if files.scenario else "check" if options.audit else "run"
    folder = RunFolder(options.out) if options.out else RunFolder.named_for(name)
    folder.check_free()
    check_reachable(options.ray)
    with observed(options) as options, open_target(options) as target:
        prepared = checked(prepare(options, files, target), options)
        manifest = replace(prepared.manifest, command="other" if options.audit else "run")
        prepared = prepared._replace(manifest=manifest)
        for line in describe_audit(manifest) if options.audit and not _must_ask(manifest, options) else ():
            options.watcher.say(line)
        admit(prepared, options, describe_audit(manifest) if options.audit else describe(manifest, prepared.trace))
        with Interrupts() as interrupts, folder:
            manifest = send(prepared, options, folder, interrupts)
            return Result(conclude(manifest, folder, options.watcher), folder.path)


def plan_lines(options: Options) -> list[str]:
    """What `run_new` would send and break. It asks the target about itself, and sends no prompt."""
    files = read_files(options)
    with open_target(options) as target:
        prepared = checked(prepare(options, files, target), options)
        return list(describe(prepared.manifest, prepared.trace))


def checked(prepared: Prepared, options: Options) -> Prepared:
    target, scenario = _in_full(options.target), _in_full(options.scenario or "")
    manifest = replace(prepared.manifest, target_given=target, scenario_given=scenario)
    prepared = prepared._replace(manifest=manifest)
    prepared = survey(prepared, options) if options.audit else prepared
    prepared = prepared._replace(manifest=replace(prepared.manifest, reuse_audits=plan_reuse_audits(prepared.manifest)))
    check_changes(prepared.manifest, prepared.keys)
    consent.check_allowed(prepared.manifest)
    check_plan(prepared.manifest, prepared.keys)
    check_files(prepared.manifest, options.ray, options.workers)
    for warning in consent.warnings(prepared.manifest, prepared.keys):
        options.watcher.say(f"Warning: {warning}")
    return prepared


def _in_full(given: str) -> str:
    """A file's absolute path, or else the text as it is."""
    path = Path(given).expanduser()
    return str(path.absolute()) if "://" not in given and not is_lab(given) and path.is_file() else given


def check_files(manifest: Manifest, ray: str, workers: int | None) -> None:
    """Checks the limit on open files, unless the drivers are on a cluster, whose nodes have their own."""
    if not is_cluster(ray):
        check_file_limit(manifest, workers or default_workers(ray), in_one_process=ray == "off")


def _must_ask(manifest: Manifest, options: Options) -> bool:
    return consent.must_ask(manifest, own_lab=is_lab(options.target)) and not options.yes


def admit(prepared: Prepared, options: Options, lines: Iterable[str]) -> None:
    """Raises unless there is consent to these lines, where that is needed, and the plan's nodes are up."""
    if _must_ask(prepared.manifest, options) and not (options.confirm and options.confirm(list(lines))):
        raise InputError("this run needs consent, so nothing was sent; answer yes at a terminal, or give --yes")
    check_nodes(prepared.manifest, NodeHealth(prepared.manifest.target, prepared.keys))


def new_worker_pool(
    host: Host, prepared: Prepared, folder: RunFolder, budget: Budget, timeline: Timeline, workers: int, serial: int
) -> WorkerPool:
    manifest = replace(prepared.manifest, workers=workers)
    return WorkerPool(host, manifest, prepared.keys, folder.path.absolute(), budget, timeline, serial)


def journal_held(manifest: Manifest, folder: RunFolder) -> contextlib.AbstractContextManager[None]:
    """With a guardian, if the run may leave anything to undo."""
    return (guarded if manifest.plan or any(all_steps(manifest)) else locked)(folder.journal)


def send(
    prepared: Prepared, options: Options, folder: RunFolder, interrupts: Interrupts, body: Callable[..., Load] = Load
) -> Manifest:
    watcher = options.watcher
    with joined(options.ray, prepared.manifest.target, prepared.keys, watcher.say) as nodes:
        interrupts.listen()
        budget, timeline = Budget(options.max_total_tokens), Timeline(prepared.manifest.scenario)
        watcher.update("probing", 0, {}, 0, [])
        prober = Prober(prepared, budget, timeline)
        manifest = uvloop.run(prober.run(interrupts))
        where = "off" if interrupts.reason or manifest.stopped else options.ray
        workers = options.workers or default_workers(where, nodes)
        probed = prepared._replace(manifest=replace(manifest, workers=workers))
        with hosting(where, workers, nodes) as host:
            interrupts.listen()
            folder.create(probed.manifest)
            worker_pool = new_worker_pool(host, probed, folder, budget, timeline, workers, prober.next_serial)
            load = body(worker_pool, folder, watcher, interrupts, prepared)
            with journal_held(manifest, folder):
                return uvloop.run(load.run(to_table(prober.records)))


def conclude(manifest: Manifest, folder: RunFolder, watcher: Watcher) -> Summary:
    """Brings the stored judgement up to what the run has learnt, and only then marks the run as ended."""

    def revised(manifest: Manifest, rows: pa.Table) -> pa.Table | None:
        final = judge(with_final_floor(rows, manifest), manifest).rows
        before, after = (part["outcome"].to_pylist().count("forbidden") for part in (rows, final))
        if after < before:
            watcher.say(f"Withdrawn: too_fast on {before - after:,} request(s), since the floor has come down.")
        return None if final.equals(rows) else final

    cause = f"The run was cut short: {manifest.stopped}. Then it could not" if manifest.stopped else "The run could not"
    try:
        _end(manifest, folder, revised)
        KeptFile(folder.path, manifest.nonce).release()
        summary = judge_folder(folder)
    except (OSError, InputError) as error:
        words = trouble(error) if isinstance(error, OSError) else error
        advice = "Once that is mended, `firedamp report` reads what was written"
        result = _as_it_is(folder)
        message = f"{cause} finish its folder: {words}. {'' if result else _what_is_kept(manifest, folder)}{advice}"
        raise Unfinished(message, folder.path, result, failed=folder.holds_failure) from None
    if _lacks_failure(summary, folder):
        message = f"{cause} store a failing finding that it showed, so its folder's result lacks that finding"
        raise Unfinished(message, folder.path, failed=True)
    watcher.ended(summary, folder.path)
    return summary


def _end(manifest: Manifest, folder: RunFolder, revised: Callable[[Manifest, pa.Table], pa.Table | None]) -> None:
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
    folder.revise(partial(revised, manifest))
    requests = max(folder.rows_written, requests)  # so that a part that has gone is missed
    folder.write_manifest(replace(manifest, ended_at=datetime.now(UTC), requests=requests))


def _what_is_kept(manifest: Manifest, folder: RunFolder) -> str:
    """Names the failing findings in a sentence, for a run whose folder can't be read."""
    with contextlib.suppress(OSError, InputError):
        if folder.holds_failure and (findings := KeptFile(folder.path, manifest.nonce).read_local().findings):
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
