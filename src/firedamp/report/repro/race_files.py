"""Writes a hunt's finding out: as a scenario for CI, a script that stands alone, and a report for a tracker."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from firedamp.judge.symptoms import NEED_A_CONTROL
from firedamp.record.folder import RunFolder, stored_manifest
from firedamp.record.hunt import HuntFinding
from firedamp.record.manifest import Manifest
from firedamp.record.store import local_folder, write_whole
from firedamp.report import hunt_words
from firedamp.report.repro.race_case import race_case
from firedamp.report.repro.race_report import race_report
from firedamp.report.repro.rerun import tenants_with_variables
from firedamp.report.repro.writer import SCRIPT_DIALECTS, filled_in
from firedamp.report.repro.yaml_text import as_yaml
from firedamp.spec.redaction import HIDDEN
from firedamp.spec.scenario import Scenario, Tenant
from firedamp.spec.stored_form import holds_hidden

_SCRIPTED = "foreign_canary", "false_success", "hang", *NEED_A_CONTROL


def write_race_files(
    found: HuntFinding, number: int, manifest: Manifest, folder: RunFolder, patience_s: float
) -> list[str]:
    """Returns their names. They go in the run folder, or in this one if that is in a store."""
    stem = f"finding-{number}" if isinstance(folder.path, Path) else f"finding-{manifest.nonce}-{number}"
    texts = dict(_texts(found, stem, stored_manifest(manifest), patience_s))
    for name, text in texts.items():
        write_whole(local_folder(folder.path) / name, text.encode())
    return list(texts)


def remove_race_files(found: HuntFinding, folder: RunFolder) -> None:
    for name in found.files:
        with contextlib.suppress(FileNotFoundError):
            (local_folder(folder.path) / name).unlink()


def _texts(found: HuntFinding, stem: str, manifest: Manifest, patience_s: float) -> Iterator[tuple[str, str]]:
    yield f"{stem}.yaml", _scenario(found, manifest)
    if not found.rates.played.hits:
        return
    apis = {manifest.api_name(request.api) for request in found.episode.requests.values()}
    has_script = found.symptom in _SCRIPTED and not found.episode.fault and apis <= set(SCRIPT_DIALECTS)
    if has_script:
        yield f"{stem}.py", filled_in("race_script.py", race_case(found, manifest, patience_s))
    yield f"{stem}.md", race_report(found, manifest, stem, has_script=has_script)


def _changed(value: msgspec.Struct, default: msgspec.Struct) -> dict[str, object]:
    usual = msgspec.to_builtins(default)
    return {name: each for name, each in msgspec.to_builtins(value).items() if each != usual.get(name)}


def _scenario(found: HuntFinding, manifest: Manifest) -> str:
    """Has only what differs from the defaults, so that it is short enough to review."""
    stated, tenants = manifest.scenario, tenants_with_variables(manifest)
    words = f"{found.symptom}. {hunt_words.needs(found)}"
    if any(holds_hidden(tenant.body) for tenant in tenants):
        words += f" Fill in each {HIDDEN} below, which may be a secret."
    scenario = replace(stated, name="", description=words, tenants=tenants)
    fields = {"format": 1} | _changed(scenario, Scenario(phases=stated.phases))
    if "tenants" in fields:
        fields["tenants"] = [_changed(tenant, Tenant("")) for tenant in tenants]
    episode = msgspec.to_builtins(found.episode)
    episode["events"] = [{name: value for name, value in event.items() if value} for event in episode["events"]]
    return as_yaml(fields | {"episode": episode}) + "\n"
