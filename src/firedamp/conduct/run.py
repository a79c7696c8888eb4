"""Takes a run through its steps."""

import os
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import uvloop
from msgspec.structs import replace

from firedamp.cluster.hosting import check_reachable, hosting
from firedamp.conduct import consent
from firedamp.conduct.interrupts import Interrupts
from firedamp.conduct.load import Load
from firedamp.conduct.options import Options
from firedamp.conduct.preparing import Prepared, prepare, read_files
from firedamp.conduct.probing import Prober
from firedamp.conduct.targets import is_lab, open_target
from firedamp.drive.budget import Budget
from firedamp.drive.crew import Crew
from firedamp.drive.timeline import Serials, Timeline
from firedamp.judge.outcomes import judge, with_final_floor
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.record.rows import to_table
from firedamp.record.summary import Summary
from firedamp.report.progress import Watcher
from firedamp.report.stored import judge_folder
from firedamp.spec.errors import InputError
from firedamp.traffic.arrivals import Share

Confirm = Callable[[list[str]], bool]


class Result(NamedTuple):
    summary: Summary
    folder: Path


def default_workers(ray: str) -> int:
    return 1 if ray == "off" else max(1, min(4, (os.cpu_count() or 1) // 2))


def conduct(options: Options, watcher: Watcher, confirm: Confirm | None = None) -> Result:
    """`confirm` is shown what will happen where that needs consent; with none, such a run needs `yes`."""
    files = read_files(options)
    name = files.scenario.name if files.scenario else "run"
    folder = RunFolder(options.out) if options.out else RunFolder.named_for(name)
    folder.check_free()
    check_reachable(options.ray)
    with open_target(options) as target:
        prepared = prepare(options, files, target)
        _get_consent(prepared.manifest, options, watcher, confirm)
        with Interrupts() as interrupts:
            manifest = _send(prepared, options, folder, watcher, interrupts)
            return Result(_conclude(manifest, folder), folder.path)


def _get_consent(manifest: Manifest, options: Options, watcher: Watcher, confirm: Confirm | None) -> None:
    consent.check_allowed(manifest)
    for warning in consent.warnings(manifest):
        watcher.say(f"Warning: {warning}")
    must_ask = consent.must_ask(manifest, own_lab=is_lab(options.target)) and not options.yes
    if must_ask and not (confirm and confirm(list(consent.describe(manifest)))):
        raise InputError("this run needs consent, so nothing was sent; answer yes at a terminal, or give --yes")


def _send(
    prepared: Prepared, options: Options, folder: RunFolder, watcher: Watcher, interrupts: Interrupts
) -> Manifest:
    budget, timeline, serials = Budget(options.max_total_tokens), Timeline(prepared.manifest.scenario), Serials()
    watcher.update("probing", 0, {}, 0, [])
    prober = Prober(prepared, budget, timeline, serials)
    manifest = uvloop.run(prober.run(interrupts))
    where = "off" if interrupts.reason else options.ray
    workers = options.workers or default_workers(where)
    with hosting(where, workers) as host:
        interrupts.listen()
        folder.create(manifest)
        collector = host.collector(folder.path.absolute(), manifest, budget)
        drivers = [host.driver(manifest, prepared.keys, collector, Share(at, workers)) for at in range(workers)]
        load = Load(Crew(manifest, collector, drivers, timeline, serials), folder, watcher, interrupts)
        return uvloop.run(load.run(to_table(prober.records)))


def _conclude(manifest: Manifest, folder: RunFolder) -> Summary:
    """Brings the stored judgement up to what the run has learnt, and only then marks the run as ended."""

    def revised(rows: pa.Table) -> pa.Table | None:
        final = judge(with_final_floor(rows, manifest), manifest).rows
        return None if final.equals(rows) else final

    try:
        folder.revise(revised)
        requests = sum(map(len, folder.rows()))
        folder.write_manifest(replace(manifest, ended_at=datetime.now(UTC), requests=requests))
    except OSError as error:
        raise InputError(
            f"cannot finish {folder.path}: {error.strerror}; `firedamp report` reads what is there"
        ) from None
    return judge_folder(folder)
