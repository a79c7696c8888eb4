"""Makes the means to see a finding again: a script, or else the command that repeats the run."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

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
from firedamp.spec.workloads import Conversations

SCRIPT_DIALECTS = ("chat", "completions", "messages", "responses")
_IMPORT = re.compile(r"from firedamp\.report\.repro\.(script_\w+) import .*\n")
_ONE_LINE_CHARS = 200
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
            advice = f"{found} {why}, which a few requests in a row can't bring back, so no script was written. "
            advice += "With --shrink, the traffic around it is played again and cut down to one. "
            if needs := rerun_needs(manifest):
                advice += f"The run stored no value that may be a secret, so first {', and '.join(needs)}. "
            advice += "Or repeat the run:"
            return WrittenRepro(rerun_command(folder, _as_a_run(manifest, evidence)), advice, 3)
        path = out or local_folder(run) / f"repro-{evidence.probe.request_id}.py"
        write_whole(path, filled_in(script.template, script.case).encode())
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


def _as_a_run(manifest: Manifest, evidence: Evidence) -> Manifest:
    """`check` tries every experiment, and tool calls on every API. A run must be told of those that are needed."""
    if not manifest.audit:
        return manifest
    experiments = [name for name in manifest.scenario.experiments if name == evidence.probe.sent_by]
    scenario = replace(manifest.scenario, experiments=experiments)
    if evidence.probe.tools:
        chats, endpoints = Conversations(turns=[1], tools_share=1.0), dict.fromkeys(manifest.tool_use, 1.0)
        scenario = replace(scenario, conversations=chats, endpoints=endpoints)
    return replace(manifest, scenario=scenario)


def _script_for(folder: RunFolder, manifest: Manifest, evidence: Evidence) -> _Script:
    is_corruption = evidence.findings[0] == CorruptOutput.name
    if not is_corruption and (why := evidence.needs_the_run):
        raise NeedsTheRun(why)
    if manifest.generator > GENERATOR:
        raise InputError(f"{folder.path}: its prompts were worded differently; use Firedamp {manifest.firedamp}")
    arms = choose_arms(folder, manifest, evidence.probe) if is_corruption else None
    for dialect in manifest.target.dialect, evidence.probe.endpoint, *manifest.scenario.endpoints:
        if dialect and dialect not in SCRIPT_DIALECTS:
            raise InputError(f"{folder.path}: a repro script can't speak the {dialect} API")
    if arms:
        return _Script("corruption_script.py", corruption_case(evidence, manifest, arms), arms.most_prompt_tokens)
    case = case_of(evidence, manifest)
    attempts = case["attempts"] * (2 if "over_limit_tokens" in case["look_for"] else 1)
    return _Script("repro_script.py", case, attempts * sum(sent["tokens"] for sent in [*case["donors"], case["probe"]]))


def _source(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _literal(value: object, indent: str = "") -> str:
    """Writes a value as Python. pprint would add kilobytes of indentation to a script that is meant to be pasted."""
    if len(repr(value)) <= _ONE_LINE_CHARS or not isinstance(value, dict | list):
        return repr(value)
    inner = indent + "    "
    if isinstance(value, list):
        return "[\n" + "".join(f"{inner}{_literal(each, inner)},\n" for each in value) + f"{indent}]"
    return "{\n" + "".join(f"{inner}{key!r}: {_literal(value[key], inner)},\n" for key in value) + f"{indent}}}"


def filled_in(name: str, case: dict[str, Any]) -> str:
    """Fills a script in. Whatever a server or a file named goes in as a Python literal, and nowhere else."""

    def pasted(found: re.Match[str]) -> str:
        return _IMPORT.sub("", _source(f"{found[1]}.py").partition("import annotations\n\n")[2]) + "\n"

    template = _IMPORT.sub(pasted, _source(name))
    assert _BLANK in template
    return template.replace(_BLANK, f"CASE: dict[str, Any] = {_literal(case)}\n", 1)
