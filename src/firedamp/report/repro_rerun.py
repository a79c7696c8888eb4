"""The command that repeats a run, for a finding that a script can't reproduce."""

import shlex

import msgspec
from msgspec.structs import replace

from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.record.store import at_hand, write_whole
from firedamp.report.repro_yaml import as_yaml


def rerun_command(folder: RunFolder, manifest: Manifest) -> str:
    """Writes the scenario and plan as they were resolved, so the flags that shaped them need no repeating."""

    def saved(name: str, value: object) -> str:
        path = at_hand(folder.path) / f"repro-{name}.yaml"
        write_whole(path, f"{as_yaml(msgspec.to_builtins(value))}\n".encode())
        return str(path)

    target, scenario = manifest.target, manifest.scenario
    flags = {
        "--target": manifest.target_given or target.url,
        "--chaos": manifest.plan and saved("plan", manifest.plan),
        "--requests": manifest.trace.rows if manifest.trace else None,
        "--groups-by": None if target.groups_by == "credential" else target.groups_by,
        "--seed": manifest.seed,
        "--model": target.model,
        # Lengths are relative to these.
        "--context-tokens": target.context_tokens,
        "--pool-tokens": target.pool_tokens,
        "--max-total-tokens": manifest.max_total_tokens,
        "--keep-answers": None if manifest.keep_answers == "flagged" else manifest.keep_answers,
    }
    switches = {"--no-floor": manifest.floor == "off", "--strict": manifest.strict, "--live": target.live}
    words = ["firedamp", "run", saved("scenario", replace(scenario, phases=[]) if scenario.trace else scenario)]
    words += [word for flag, value in flags.items() if value is not None for word in (flag, str(value))]
    words += [word for name in target.api_key_env for word in ("--api-key-env", name)]
    return shlex.join(words + [switch for switch, on in switches.items() if on])
