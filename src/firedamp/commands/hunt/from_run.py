"""`repro --shrink`: makes an episode of the traffic around a run's finding, and follows it up as a hunt would."""

import dataclasses
from urllib.parse import urlsplit

import numpy as np
from msgspec.structs import replace

from firedamp.chaos.episode_injector import as_asked_for
from firedamp.commands.conclusion import Result
from firedamp.commands.hunt.command import run_hunt
from firedamp.commands.hunt.recorded import episode_of
from firedamp.commands.restore import restored_scenario
from firedamp.judge.columns import Columns
from firedamp.judge.outcomes import judge, with_floor
from firedamp.judge.symptoms import symptoms
from firedamp.record.folder import RunFolder
from firedamp.record.hunt import Geometry, Hunt
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record, to_record, to_table
from firedamp.record.store import Location
from firedamp.report.repro.evidence import gather
from firedamp.runner.options import Options
from firedamp.runner.preparation import Files
from firedamp.runner.targets import is_lab, open_target
from firedamp.spec.episode import EpisodeFault
from firedamp.spec.errors import InputError
from firedamp.spec.stored_form import holds_hidden

_MOST_REQUESTS = 120
_BEFORE_S = 2.0


def shrink_finding(run: Location, request: str, target: str | None, hunt: Hunt, options: Options) -> Result:
    folder = RunFolder(run)
    stored = folder.read_manifest()
    evidence = gather(folder, stored, request)
    victim, judged = evidence.probe, judge(with_floor(to_table([evidence.probe]), stored), stored).rows
    if not (shown := [symptom for symptom, found in symptoms(Columns(judged, stored)).items() if found.any()]):
        kind = evidence.findings[0]
        raise InputError(f"{victim.request_id} has {kind}, which no single answer shows, so it can't be shrunk")
    records, fault = _around(folder, stored, victim), _fault_met(folder, stored, victim)
    if fault:
        fault = replace(fault, at_s=round(max(0.0, fault.at_s - records[0].sent_s), 3))
    episode = episode_of(records, stored, (stored.hunt and stored.hunt.geometry) or Geometry(), fault)
    options = _aimed(options, stored, target)
    options = dataclasses.replace(options, hunt=replace(hunt, suspect=episode, suspected=shown[0]))
    scenario = restored_scenario(stored.scenario, stored.scenario_given, options)
    return run_hunt(options, Files(scenario, stored.plan if fault else None, None))


def _aimed(options: Options, stored: Manifest, given: str | None) -> Options:
    """Chooses the target. Only the run's own gets the run's keys, model and limits, and stays live if it was."""
    target = given or stored.target_given or stored.target.url
    if holds_hidden(target):
        raise InputError("the run folder leaves out what may be secret in the target's URL; give --target")
    options, then = dataclasses.replace(options, target=target, groups_by=stored.target.groups_by), stored.target
    if given and is_lab(given):
        return options
    if not is_lab(target):
        with open_target(options) as found:
            if urlsplit(found.url).netloc != urlsplit(then.url).netloc:
                return options
    kept = {name: getattr(then, name) for name in ("model", "context_tokens", "pool_tokens", "live")}
    return dataclasses.replace(options, api_key_env=options.api_key_env or then.api_key_env, **kept)


def _around(folder: RunFolder, manifest: Manifest, victim: Record) -> list[Record]:
    """Returns the victim, those whose text it has or was given, and the nearest in time of the others."""
    sources = [mark.source_request for mark in victim.marks if mark.source_request and not mark.in_prompt]
    related, near = list[Record](), list[Record]()
    for rows in folder.rows():
        columns = Columns(rows, manifest)
        began_s = columns["sent_s"]
        sent = columns.has("sent_at") & columns.among("credential", "own") & (began_s <= victim.ended_s)
        is_related = (columns["document"] == victim.document) | columns.among("request_id", *sources)
        is_near = began_s + np.nan_to_num(columns["total_s"]) >= victim.sent_s - _BEFORE_S
        related += map(to_record, rows.filter(sent & is_related).to_pylist())
        near += map(to_record, rows.filter(sent & is_near & ~is_related).to_pylist())
    related, near = (sorted(each, key=lambda r: abs(r.sent_s - victim.sent_s)) for each in (related, near))
    return sorted([*related[: _MOST_REQUESTS // 2], *near][:_MOST_REQUESTS], key=lambda record: record.sent_s)


def _fault_met(folder: RunFolder, manifest: Manifest, victim: Record) -> EpisodeFault | None:
    """Returns the fault on nodes that the victim met, at its time on the run's clock. Any other is in the traffic."""
    began_s = {
        entry.fault: entry.at_s or 0.0 for entry in reversed(folder.read_journal()) if entry.event == "injecting"
    }
    for fault in manifest.plan.faults if manifest.plan else []:
        for name in victim.faults:
            if fault.on_nodes and name.rpartition("-")[0] == f"{fault.kind}-{fault.role}" and name in began_s:
                return replace(as_asked_for(fault), at_s=began_s[name])
    return None
