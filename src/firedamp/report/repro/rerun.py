"""The command that repeats a run, for a finding that a script can't reproduce."""

import shlex

import msgspec
from msgspec.structs import replace

from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.record.store import local_folder, write_whole
from firedamp.report.repro.variables import variable, with_variables
from firedamp.report.repro.yaml_text import as_yaml
from firedamp.spec.extras import variables_in
from firedamp.spec.redaction import HIDDEN
from firedamp.spec.scenario import Tenant
from firedamp.spec.stored_form import holds_hidden

_URL_VARIABLE = "TARGET_URL"
_REFERENCE_VARIABLE = "REFERENCE_RUN"


def rerun_needs(manifest: Manifest) -> list[str]:
    """What the user must supply before the command works, each as an instruction."""
    variables = [_URL_VARIABLE] if holds_hidden(_target(manifest)) else []
    for stored, written in zip(manifest.scenario.tenants, tenants_with_variables(manifest), strict=True):
        hidden = [name for name, value in stored.headers.items() if value == HIDDEN]
        variables += [variables_in(written.headers[name])[0] for name in hidden]
        variables += [written.api_key_env] if stored.api_key_command and written.api_key_env else []
    needs = [f"set {', '.join(f'${name}' for name in variables)}"] if variables else []
    if any(holds_hidden(tenant.body) for tenant in manifest.scenario.tenants):
        needs.append(f"fill in each {HIDDEN} in repro-scenario.yaml")
    if manifest.reference:
        needs.append(f"set ${_REFERENCE_VARIABLE} to the folder of the run {manifest.reference.name}")
    return needs


def _target(manifest: Manifest) -> str:
    return manifest.target_given or manifest.target.url


def tenants_with_variables(manifest: Manifest) -> list[Tenant]:
    """The stored tenants, with variables in place of their hidden headers and key commands."""
    return [
        replace(
            tenant,
            headers=with_variables(tenant.headers, number),
            api_key_env=variable("key", tenant_number=number) if tenant.api_key_command else tenant.api_key_env,
            api_key_command=None,
        )
        for number, tenant in enumerate(manifest.scenario.tenants, 1)
    ]


def rerun_command(folder: RunFolder, manifest: Manifest) -> str:
    """Writes the scenario and plan as they were resolved, so the flags that shaped them need no repeating."""

    def saved(name: str, value: object) -> str:
        path = local_folder(folder.path) / f"repro-{name}.yaml"
        write_whole(path, f"{as_yaml(msgspec.to_builtins(value))}\n".encode())
        return str(path)

    target, scenario = manifest.target, replace(manifest.scenario, tenants=tenants_with_variables(manifest))
    limits = [each.target.limits for each in manifest.by_model().values()]
    flags = {
        "--target": None if holds_hidden(_target(manifest)) else _target(manifest),
        "--chaos": manifest.plan and saved("plan", manifest.plan),
        "--requests": manifest.trace.rows if manifest.trace else None,
        "--groups-by": None if target.groups_by == "credential" else target.groups_by,
        "--seed": manifest.seed,
        "--model": target.model,
        # Lengths are relative to these. A flag is for every model.
        "--context-tokens": target.context_tokens if len({each.context_tokens for each in limits}) == 1 else None,
        "--pool-tokens": target.pool_tokens if len({each.pool_tokens for each in limits}) == 1 else None,
        "--max-total-tokens": manifest.max_total_tokens,
        "--keep-answers": None if manifest.keep_answers == "flagged" else manifest.keep_answers,
    }
    switches = {"--no-floor": manifest.floor == "off", "--strict": manifest.strict, "--live": target.live}
    switches |= {"--load-only": manifest.load_only, "--new-connections": not target.keep_alive}
    words = ["firedamp", "run", saved("scenario", replace(scenario, phases=[]) if scenario.trace else scenario)]
    words += [word for flag, value in flags.items() if value is not None for word in (flag, str(value))]
    words += [word for name in target.api_key_env for word in ("--api-key-env", name)]
    command = shlex.join(words + [switch for switch, on in switches.items() if on])
    if manifest.reference:
        command += f' --reference "${_REFERENCE_VARIABLE}"'
    return command if flags["--target"] else f'{command} --target "${_URL_VARIABLE}"'
