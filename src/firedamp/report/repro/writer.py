"""Makes the means to see a finding again: a script, or else the command that repeats the run."""

import pprint
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from firedamp.judge.checks.corrupt_output import CorruptOutput
from firedamp.record.folder import RunFolder, stored_manifest
from firedamp.record.manifest import GENERATOR, Manifest
from firedamp.record.store import Location, local_folder, write_whole
from firedamp.report.repro.case import case_of
from firedamp.report.repro.corruption_arms import NeedsTheRun, choose_arms
from firedamp.report.repro.corruption_case import corruption_case
from firedamp.report.repro.evidence import Evidence, gather
from firedamp.report.repro.rerun import rerun_command, rerun_needs
from firedamp.spec.errors import InputError

_SCRIPT_DIALECTS = ("chat", "completions")
_BLANK = "CASE: dict[str, Any] = {}\n"


class WrittenRepro(NamedTuple):
    result: str  # the script's path, or the command
    advice: str
    exit_status: int


class _Script(NamedTuple):
    template: str
    case: dict[str, Any]
    most_prompt_tokens: int


def reproduce(run: Location, request: str, out: Path | None = None) -> WrittenRepro:
    folder = RunFolder(run)
    manifest = stored_manifest(folder.read_manifest())
    evidence = gather(folder, manifest, request)
    found = f"{evidence.probe.request_id} ({', '.join(evidence.findings)})"
    try:
        try:
            script = _script_for(folder, manifest, evidence)
        except NeedsTheRun as why:
            advice = f"{found} {why}, which a script can't bring back, so none was written. "
            if needs := rerun_needs(manifest):
                advice += f"The run stored no value that may be a secret, so first {', and '.join(needs)}. "
            advice += "Repeat the run:"
            return WrittenRepro(rerun_command(folder, manifest), advice, 3)
        path = out or local_folder(run) / f"repro-{evidence.probe.request_id}.py"
        write_whole(path, _filled_in(script).encode())
    except OSError as error:
        raise InputError(f"cannot write {out or f'in {local_folder(run)}'}: {error.strerror}") from None
    case, tokens = script.case, script.most_prompt_tokens
    variables = dict.fromkeys(f"${tenant['key_env']}" for tenant in case["tenants"].values())
    advice = (
        f"This script reproduces {found} with at most {tokens:,} prompt tokens, and exits 1 if the fault shows. "
        f"It reads any keys from {', '.join(variables)}."
    )
    if hidden := [f"${name}" for name in case["hidden"]]:
        advice += f" Header and body values that may be secrets are left out; it reads them from {', '.join(hidden)}."
    if not case["url"]:
        advice += f" Give it the URL as its argument, since only {manifest.target.url} was stored."
    return WrittenRepro(str(path), advice, 0)


def _script_for(folder: RunFolder, manifest: Manifest, evidence: Evidence) -> _Script:
    is_corruption = evidence.findings[0] == CorruptOutput.name
    if not is_corruption and (why := evidence.needs_the_run):
        raise NeedsTheRun(why)
    if manifest.generator > GENERATOR:
        raise InputError(f"{folder.path}: its prompts were worded differently; use Firedamp {manifest.firedamp}")
    arms = choose_arms(folder, manifest, evidence.probe) if is_corruption else None
    if manifest.target.dialect not in _SCRIPT_DIALECTS:
        raise InputError(f"{folder.path}: a repro script can't speak the {manifest.target.dialect} API")
    if arms:
        return _Script("corruption_script.py", corruption_case(evidence, manifest, arms), arms.most_prompt_tokens)
    case = case_of(evidence, manifest)
    attempts = case["attempts"] * (2 if "over_limit_tokens" in case["look_for"] else 1)
    return _Script("repro_script.py", case, attempts * sum(sent["tokens"] for sent in [*case["donors"], case["probe"]]))


def _filled_in(script: _Script) -> str:
    """Fills the script in. Whatever a server or a file named goes in as a Python literal, and nowhere else."""
    lines = ["CASE: dict[str, Any] = {"]
    for name, value in script.case.items():
        text = pprint.pformat(value, width=112, sort_dicts=False).replace("\n", "\n        ")
        lines.append(f"    {name!r}:\n        {text}," if "\n" in text else f"    {name!r}: {text},")
    template = files(__package__).joinpath(script.template).read_text(encoding="utf-8")
    assert _BLANK in template
    return template.replace(_BLANK, "\n".join([*lines, "}\n"]), 1)
