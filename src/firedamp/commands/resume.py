"""`--resume`: carries a run or a hunt on in its own folder, from where its rows end."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

import uvloop
from msgspec.structs import replace

from firedamp.chaos.backends.pods import replicas
from firedamp.chaos.healing import heal
from firedamp.cluster.hosting import check_reachable
from firedamp.commands.conclusion import Result, conclude
from firedamp.commands.hunt.command import describe_hunt, hunt_steps
from firedamp.commands.monitoring import observed
from firedamp.commands.plan import describe
from firedamp.commands.restore import given_again, restored_scenario, restored_target
from firedamp.drive.budget import Budget
from firedamp.drive.driver_handle import SPARE_SERIALS
from firedamp.drive.outbox import UNSTORED_FOR_S
from firedamp.drive.timeline import Timeline
from firedamp.judge.check import absent, plugin_checks
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import GENERATOR, Gap, Manifest
from firedamp.record.store import Location
from firedamp.report.stored import manifest_as_learnt
from firedamp.runner.options import Options
from firedamp.runner.preparation import Prepared, ask_target
from firedamp.runner.resume_point import ResumePoint, read_resume_point
from firedamp.runner.runner import Runner, Start
from firedamp.runner.scenario_steps import play_scenario
from firedamp.runner.targets import is_lab, open_target
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys
from firedamp.spec.target import Target
from firedamp.traffic.corpus import read_corpus
from firedamp.traffic.traces.trace_file import TraceFile

_MAY_CHANGE = ("resume", "ray", "yes", "metrics", "grafana", "max_total_tokens", "watcher", "confirm")
_GIVEN_AGAIN = ("scenario", "target")
# Of requests, at the most, were sent and never stored, as when a store froze. Their numbers are not used again.
_UNRECORDED_S = UNSTORED_FOR_S + 10.0
_SHORTEST_PACED_S = 1.0
_TICK_S = 0.001


def resume(options: Options, command: Literal["run", "hunt"]) -> Result:
    assert options.resume
    folder = RunFolder(options.resume)
    _check_flags(options)
    if (made_by := _check_resumable(folder.read_manifest(), folder.path).command) != command:
        raise InputError(f"{folder.path} is a {made_by}; carry it on with `firedamp {made_by} --resume`")
    check_reachable(options.ray)
    with folder:
        folder.take_over()
        return _resume_in(folder, options)


def _resume_in(folder: RunFolder, options: Options) -> Result:
    for step in heal(folder.journal):
        if step.failure:
            raise InputError(f"{step.node} is still down after {step.fault}: {step.failure}")
    stored = _check_resumable(manifest_as_learnt(folder), folder.path)
    resume_point = read_resume_point(folder, stored)
    if stored.requests not in (None, resume_point.rows):
        raise InputError(f"{folder.path} holds {resume_point.rows:,} rows of the {stored.requests:,} written")
    stored = replace(stored, scenario=restored_scenario(stored.scenario, stored.scenario_given, options))
    if not is_lab(stored.target_given):
        stored = replace(stored, target=restored_target(stored.target, stored.target_given, options))
    elif given_again(options) not in (None, stored.target_given):
        raise InputError(f"--target: the run's target was {stored.target_given}")
    options = dataclasses.replace(options, target=stored.target_given)
    with observed(options) as options, _target_of(stored, options) as target:
        prepared = _prepared(stored, target, options)
        done = f"This carries on from {resume_point.clock_s:.0f} s into the run, after {resume_point.rows:,} requests."
        runner = Runner(dataclasses.replace(options, workers=stored.workers))
        runner.check_possible(prepared)
        lines = describe_hunt(prepared.manifest) if stored.hunt else describe(prepared.manifest, prepared.trace)
        runner.admit(prepared, [*lines, done])
        with runner.interrupts:
            return Result(conclude(_send(runner, prepared, resume_point, folder), folder, options.watcher), folder.path)


def _check_flags(options: Options) -> None:
    unchanged = dataclasses.replace(Options(), **{name: getattr(options, name) for name in _MAY_CHANGE + _GIVEN_AGAIN})
    if options != unchanged:
        raise InputError(
            "--resume takes the scenario, target and plan from the run; beside it, give only --ray, --yes, --metrics, "
            "--grafana, --plugin, --max-total-tokens, or the same scenario and --target again"
        )


def _check_resumable(manifest: Manifest, path: Location) -> Manifest:
    reasons = {
        "it ran to its end": manifest.ended_at and not manifest.stopped,
        "only a `run` or a `hunt` can be, and another command made it": manifest.command == "other",
        "its changes of access were undone when it stopped": any(phase.change for phase in manifest.scenario.phases),
        f"Firedamp {manifest.firedamp} built its prompts differently": manifest.generator > GENERATOR,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise InputError(f"{path} can't be resumed: {reason}")
    if names := absent(manifest):
        raise InputError(f"{path} was run with the check(s) {', '.join(names)}; give the same --plugin again")
    return manifest


@contextmanager
def _target_of(stored: Manifest, options: Options) -> Iterator[Target]:
    """Opens the run's target. Its own lab has gone with it, so another is started."""
    target = stored.target
    if not is_lab(stored.target_given):
        yield replicas.with_replicas(target, stored.plan)
        return
    sizes = {"context_tokens": target.context_tokens, "pool_tokens": target.pool_tokens}
    with open_target(dataclasses.replace(options, api_key_env=target.api_key_env, **sizes)) as lab:  # type: ignore[arg-type]
        yield replace(target, url=lab.url, nodes=lab.nodes, api_key_file=lab.api_key_file, access=lab.access)


def _prepared(stored: Manifest, target: Target, options: Options) -> Prepared:
    """Prepares the run again. A pass is evidence for one configuration, so the target must still be what it was."""
    keys = Keys(stored.scenario.tenants, target, stored.dealt_keys)
    found = ask_target(target, keys, target.model)
    if (version := found.version and keys.redact(found.version)) != stored.engine_version:
        raise InputError(f"the target's version was {stored.engine_version}, and is now {version}; start a new run")
    images = replicas.images(target.nodes, {})
    if new := [image for role in images for image in images[role] if image not in stored.images.get(role, ())]:
        raise InputError(f"the target's pods now run {new[0]}; start a new run")
    trace = None
    if stored.trace and (stated := stored.scenario.trace):
        trace = TraceFile(Path(stated.file or ""), stored.trace.rows, None)
        # Files that were renamed have the same totals, but their sessions start at other times.
        same_span = math.isclose(trace.span_s / stated.speed, stored.scenario.duration_s or 0.0, abs_tol=0.001)
        if trace.facts != stored.trace or not same_span:
            raise InputError(f"{stated.file} has changed since the run began")
    if stored.corpus and (name := stored.scenario.corpus):
        corpus = read_corpus(name, stored.corpus.sizes)
        if corpus.sha256 != stored.corpus.sha256:
            raise InputError(f"{name} has changed since the run began")
        stored = replace(stored, corpus=corpus)
    budget = options.max_total_tokens or stored.max_total_tokens
    manifest = replace(
        stored, target=target, max_total_tokens=budget, ended_at=None, stopped=None, requests=None, inferred=None
    )
    return Prepared(replace(manifest, plugin_checks=plugin_checks()), keys, found.models, trace)


def _send(runner: Runner, prepared: Prepared, resume_point: ResumePoint, folder: RunFolder) -> Manifest:
    manifest = prepared.manifest
    budget, at_s = Budget(manifest.max_total_tokens), resume_point.clock_s + _TICK_S
    budget.spent = resume_point.spent_tokens
    spare = _spare_numbers(manifest, resume_point)
    earlier = max((gap.first_index for gap in manifest.gaps), default=0)
    with runner.joined(prepared), runner.hosted():
        down_s = max(0.0, (datetime.now(UTC) - resume_point.last_sent_at).total_seconds())
        gap = Gap("run", resume_point.last_sent_at, down_s, at_s, first_index=earlier + spare)
        prepared = prepared._replace(manifest=replace(manifest, gaps=[*manifest.gaps, gap]))
        serial = resume_point.next_serial + spare + SPARE_SERIALS * manifest.workers
        with runner.load(Start(prepared, budget, Timeline(manifest.scenario, at_s + _TICK_S), serial), folder) as load:
            folder.reopen(prepared.manifest)
            load.worker_pool.calm_period = resume_point.calm_period
            load.worker_pool.next_indices[manifest.scenario.main_phase] = max(resume_point.next_index, earlier) + spare
            return uvloop.run(load.run(partial(hunt_steps if manifest.hunt else play_scenario, load, resume_point)))


def _spare_numbers(manifest: Manifest, resume_point: ResumePoint) -> int:
    """Counts the request numbers to skip. A prompt sent before would be answered from the cache, and seem too fast."""
    phases = manifest.scenario.phases
    planned = max(max(phase.rate or 0.0, phase.ramp_to or 0.0) for phase in phases)
    paced_s = resume_point.clock_s - min(resume_point.first_sent_s.values(), default=0.0)
    seen = resume_point.rows / max(_SHORTEST_PACED_S, paced_s)
    at_once = max((phase.concurrency or 0) + phase.burst for phase in phases)
    return math.ceil(max(planned, seen) * _UNRECORDED_S) + 2 * at_once + SPARE_SERIALS
