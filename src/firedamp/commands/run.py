"""`run`, `check` and `plan`: one new run of a scenario."""

from functools import partial

import uvloop
from msgspec.structs import replace

from firedamp.cluster.hosting import check_reachable
from firedamp.commands.check import describe_audit, survey
from firedamp.commands.conclusion import Result, conclude
from firedamp.commands.monitoring import observed
from firedamp.commands.plan import describe
from firedamp.record.folder import RunFolder
from firedamp.runner.options import Options
from firedamp.runner.preparation import Files, Prepared, prepare, read_files
from firedamp.runner.runner import Runner
from firedamp.runner.scenario_steps import play_scenario
from firedamp.runner.targets import open_target
from firedamp.spec.target import Target


def run_new(options: Options) -> Result:
    files = read_files(options)
    name = files.scenario.name if files.scenario else "check" if options.audit else "run"
    folder = RunFolder(options.out) if options.out else RunFolder.named_for(name)
    folder.check_free()
    check_reachable(options.ray)
    with observed(options) as options, open_target(options) as target:
        runner = Runner(options)
        prepared = runner.checked(_prepared(options, files, target))
        manifest = prepared.manifest
        for line in describe_audit(manifest) if options.audit and not runner.must_ask(manifest) else ():
            options.watcher.say(line)
        runner.admit(prepared, describe_audit(manifest) if options.audit else describe(manifest, prepared.trace))
        with runner.interrupts, folder:
            with runner.loaded(prepared, folder) as load:
                manifest = uvloop.run(load.run(partial(play_scenario, load)))
            return Result(conclude(manifest, folder, options.watcher), folder.path)


def plan_lines(options: Options) -> list[str]:
    """What `run_new` would send and break. It asks the target about itself, and sends no prompt."""
    files = read_files(options)
    with open_target(options) as target:
        prepared = Runner(options).checked(_prepared(options, files, target))
        return list(describe(prepared.manifest, prepared.trace))


def _prepared(options: Options, files: Files, target: Target) -> Prepared:
    prepared = prepare(options, files, target)
    prepared = prepared._replace(manifest=replace(prepared.manifest, command="other" if options.audit else "run"))
    return survey(prepared, options) if options.audit else prepared
