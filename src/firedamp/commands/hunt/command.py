"""`hunt`: sets a run up as `run` does, and searches once its baseline has been sent."""

from collections.abc import Iterator

import uvloop
from msgspec.structs import replace

from firedamp.chaos.episode_injector import as_asked_for
from firedamp.cluster.hosting import check_reachable
from firedamp.commands.conclusion import Result, conclude
from firedamp.commands.hunt.search import hunt
from firedamp.commands.monitoring import observed
from firedamp.commands.plan import describe_budget
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.runner.load import Load
from firedamp.runner.options import Options
from firedamp.runner.preparation import Files, prepare, read_files
from firedamp.runner.resume_point import ResumePoint
from firedamp.runner.runner import Runner
from firedamp.runner.scenario_steps import play_scenario
from firedamp.runner.targets import open_target, recovery_s
from firedamp.spec.overrides import default_scenario
from firedamp.spec.scenario import BASELINE, Scenario
from firedamp.spec.text import seconds


def run_hunt(options: Options, files: Files | None = None) -> Result:
    files = files or read_files(options)
    folder = RunFolder(options.out) if options.out else RunFolder.named_for("hunt")
    folder.check_free()
    check_reachable(options.ray)
    with observed(options) as options, open_target(options) as target:
        target = replace(target, recover_within_s=recovery_s(target, options))
        scenario = senders_of(files.scenario or default_scenario(target.key_count))
        prepared, runner = prepare(options, files._replace(scenario=scenario), target), Runner(options)
        prepared = runner.checked(prepared._replace(manifest=replace(prepared.manifest, command="hunt")))
        runner.admit(prepared, describe_hunt(prepared.manifest))
        with runner.interrupts, folder:
            with runner.loaded(prepared, folder) as load:
                manifest = uvloop.run(load.run(lambda: hunt_steps(load)))
            return Result(conclude(manifest, folder, options.watcher), folder.path)


async def hunt_steps(load: Load, resumed: ResumePoint | None = None) -> None:
    await play_scenario(load, resumed)
    await hunt(load)


def senders_of(stated: Scenario) -> Scenario:
    """Keeps who sends to which models, and what they may share. A hunt draws its own traffic."""
    tenants = [replace(tenant, prompt_tokens=None, output_tokens=None) for tenant in stated.tenants]
    kept = {name: getattr(stated, name) for name in ("sharing", "kept_apart", "models", "deadline", "answers")}
    return Scenario(name="hunt", tenants=tenants, phases=[BASELINE], **kept)


def describe_hunt(manifest: Manifest) -> Iterator[str]:
    assert manifest.hunt
    hunt, target = manifest.hunt, manifest.target
    what = f"Replays of {hunt.suspect.size} events" if hunt.suspect else f"A hunt of {seconds(hunt.duration_s)}"
    tenants = f"{len(manifest.scenario.tenants)} tenant(s)"
    yield f"{what} on {target.shown_url} ({target.model}), {tenants}, seed {manifest.seed}."
    more = seconds(3 * hunt.per_finding_s)
    yield f"A suspect that is under way at the end may take up to {more} more, to vary, confirm and shrink."
    yield "It keeps the target busy throughout, so its cost follows from the target's speed."
    if manifest.plan:
        faults = ", ".join(str(as_asked_for(fault)) for fault in manifest.plan.faults)
        yield f"Episodes may have these faults, on any node of the role: {faults}."
        yield f"Blast radius: {manifest.plan.blast_radius.leave_standing} node(s) of each role stay up."
    yield describe_budget(manifest)
    yield (
        "It floods the KV pool, sends prompts at its very edge and cancels requests at every stage, which can wedge a "
        "replica or surface real customers' text. It is for deployments that you operate."
    )
