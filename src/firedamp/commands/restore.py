"""Reads again, for `--resume`, the values that a run left out of its folder.

No hash of them is stored, since a short secret could be guessed from it. So what is read is checked against all that
was stored around those values, and a secret may have been rotated meanwhile.
"""

import dataclasses
from pathlib import Path

from msgspec.structs import replace

from firedamp.runner.options import Options
from firedamp.runner.targets import is_lab, open_target
from firedamp.spec.errors import InputError
from firedamp.spec.scenario import Scenario, load_scenario
from firedamp.spec.stored_form import (
    TARGET_FIELDS,
    TENANT_FIELDS,
    hidden_fields,
    holds_hidden,
    stored_target,
    stored_tenant,
)
from firedamp.spec.target import Target


def given_again(options: Options) -> str | None:
    """The `--target` beside `--resume`, if there is one."""
    return None if options.target == Options().target else options.target


def restored_target(stored: Target, first_given: str, options: Options) -> Target:
    """The run's target, with its values from `--target`, or else from the file that the run was given."""
    given, missing = given_again(options), hidden_fields(stored, TARGET_FIELDS)
    if not (given or missing):
        return stored
    if not given and (holds_hidden(first_given) or not Path(first_given).expanduser().is_file()):
        source = "the same URL" if "://" in first_given else f"the target file, which is no longer at {first_given}"
        raise InputError(
            f"the run folder leaves out what may be secret in the target's {', '.join(missing)}; "
            f"beside --resume, give --target with {source}"
        )
    if given and is_lab(given):
        raise InputError("--target: the run's target was not the lab")
    with open_target(dataclasses.replace(options, target=given or first_given)) as found:
        # `--api-key-env` may have taken the place of the file's commands.
        found = found if stored.api_key_command else replace(found, api_key_command=[])
    then, now = stored_target(replace(stored, nodes=stored.stated_nodes)), stored_target(found)
    if changed := [field for field in (*TARGET_FIELDS, "endpoint") if getattr(then, field) != getattr(now, field)]:
        raise InputError(
            f"{'--target' if given else first_given} differs from the run's target in its {', '.join(changed)}; "
            "give --target as it was, or start a new run"
        )
    values = {field: getattr(found, field) for field in TARGET_FIELDS}
    return replace(stored, **values | {"nodes": [*found.nodes, *(node for node in stored.nodes if node.replica)]})


def restored_scenario(stored: Scenario, first_given: str, options: Options) -> Scenario:
    """The run's scenario, with its tenants' values from SCENARIO, or else from the file that the run was given."""
    missing = dict.fromkeys(field for tenant in stored.tenants for field in hidden_fields(tenant, TENANT_FIELDS))
    if not (options.scenario or missing):
        return stored
    if not options.scenario and not Path(first_given).is_file():
        raise InputError(
            f"the run folder leaves out what may be secret in the tenants' {', '.join(missing)}; "
            "give the scenario file again: firedamp run SCENARIO --resume RUN"
        )
    name = options.scenario or first_given
    tenants = load_scenario(name).tenants
    if [stored_tenant(tenant) for tenant in tenants] != [stored_tenant(tenant) for tenant in stored.tenants]:
        raise InputError(f"the tenants of {name} differ from the run's; give it as it was, or start a new run")
    return replace(stored, tenants=tenants)
