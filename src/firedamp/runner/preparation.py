"""Resolves files, flags and what the target says of itself into a manifest. It sends no prompt."""

import functools
import secrets
import string
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import uvloop
from msgspec.structs import asdict, replace

from firedamp.chaos.backends.pods import replicas
from firedamp.chaos.episode_injector import episode_plan
from firedamp.judge import floor
from firedamp.judge.check import plugin_checks
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Calibration, Manifest
from firedamp.runner import models
from firedamp.runner.options import Options
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys, deal
from firedamp.spec.overrides import Overrides, default_scenario, override, scale_plan
from firedamp.spec.plan import Plan, load_plan
from firedamp.spec.scenario import Scenario, load_scenario
from firedamp.spec.sharing import groups_by_phase, identities
from firedamp.spec.target import Gpus, ModelLimits, Target
from firedamp.spec.workloads import Trace
from firedamp.traffic.traces.trace_file import TraceFile
from firedamp.wire.client import Client
from firedamp.wire.discovery import Discovery, discover
from firedamp.wire.engine_profile import BASE_MODEL

_MOST_ADAPTERS = 2


class Files(NamedTuple):
    scenario: Scenario | None
    plan: Plan | None
    saved_floor: Manifest | None


class Prepared(NamedTuple):
    manifest: Manifest
    keys: Keys
    models: list[str]  # all that the target lists
    trace: TraceFile | None = None


def read_files(options: Options) -> Files:
    if options.resume:
        raise InputError("--resume belongs to `run` and `hunt` alone")
    if options.no_floor and options.floor_from:
        raise InputError("give --no-floor or --floor-from, not both")
    if options.load_only and (options.audit or options.hunt or options.floor_from or options.reference):
        raise InputError(
            "--load-only verifies no answer, so it can't serve `check`, `hunt`, --floor-from or --reference"
        )
    saved = RunFolder(options.floor_from).read_manifest() if options.floor_from else None
    if saved and not floor.succeeded(saved.calibration):
        raise InputError(f"--floor-from {options.floor_from}: that run holds no calibration")
    return Files(
        load_scenario(options.scenario) if options.scenario else None,
        load_plan(options.chaos) if options.chaos else None,
        saved,
    )


def _adapters(target: Target, found: Discovery) -> dict[str, dict[str, object]]:
    """Those that are to be tested, and after them their base. The target's own model stands for an unknown base."""
    stated: dict[str, dict[str, object]] = {name: {"model": name} for name in target.adapters if name != found.model}
    adapters = stated or found.adapters
    chosen = {name: adapters[name] for name in [name for name in adapters if name != BASE_MODEL][:_MOST_ADAPTERS]}
    return chosen and chosen | {BASE_MODEL: adapters.get(BASE_MODEL, {})}


def prepare(options: Options, files: Files, target: Target) -> Prepared:
    if options.api_key_env:
        target = replace(target, api_key_env=list(options.api_key_env), api_key_file=[], api_key_command=[])
    stated = files.scenario or default_scenario(target.key_count)
    scenario, trace = _with_trace(override(stated, options.overrides), options.overrides)
    scenario = _for_load_only(scenario) if options.load_only else scenario
    if options.reference and scenario.answers != "known":
        raise InputError(f"--reference compares checked answers, and the scenario has `answers: {scenario.answers}`")
    dealt_keys = deal(scenario.tenants, target.key_count, groups_by_phase(scenario)[-1])
    keys = Keys(scenario.tenants, target, dealt_keys)
    plan = files.plan and scale_plan(files.plan, stated, scenario)
    if options.hunt or scenario.episode:
        plan = episode_plan(plan, scenario.episode)
    target = replicas.with_replicas(target, plan)
    model = models.own_model(scenario, options.model or target.model)
    tenants = models.own_tenants(scenario, model or "")
    found = ask_target(target, keys, model, next(iter(tenants), None))
    tenants = models.own_tenants(scenario, found.model)
    target = replace(
        target,
        model=found.model,
        context_tokens=options.context_tokens or target.context_tokens,
        pool_tokens=options.pool_tokens or target.pool_tokens,
        live=options.live or target.live,
        groups_by=options.groups_by or target.groups_by,
        keep_alive=target.keep_alive and not options.new_connections,
        gpus=_gpus(options, target.gpus),
    )
    others = models.other_models(scenario, target, functools.partial(ask_target, target, keys))
    target = replace(target, **asdict(models.limits_of(target, found)))
    for name in found.model, *others:
        keys.redactor.allow_parts_of(name)
    if files.saved_floor and files.saved_floor.target.model != target.model:
        raise InputError(f"--floor-from: that run calibrated {files.saved_floor.target.model}, not {target.model}")
    if files.saved_floor and (new := others.keys() - files.saved_floor.calibration.of_models.keys()):
        raise InputError(f"--floor-from: that run did not calibrate {min(new)}")
    manifest = Manifest(
        firedamp=version("firedamp"),
        seed=secrets.randbelow(1_000_000) if options.seed is None else options.seed,
        # Never from the seed: a second run with the same one would find its prompts in the target's cache.
        nonce="".join(secrets.choice(string.ascii_lowercase) + secrets.choice(string.digits) for _ in range(5)),
        started_at=datetime.now(UTC),
        scenario=scenario,
        target=target,
        tenants=tenants,
        models=others,
        plan=plan,
        hunt=options.hunt,
        identities=identities(scenario, target, keys),
        credentials=identities(scenario, replace(target, groups_by="credential"), keys),
        dealt_keys=dealt_keys,
        adapters={keys.redact(name): fields for name, fields in _adapters(target, found).items()},
        trace=trace.facts if trace else None,
        labels={keys.redact(name): keys.redact(value) for name, value in options.labels.items()},
        engine=found.engine,
        engine_version=found.version and keys.redact(found.version),
        images=replicas.images(target.nodes, {}),
        floor=_floor_source(options, [target, *(model.limits for model in others.values())]),
        calibration=files.saved_floor.calibration if files.saved_floor else Calibration(),
        reference=options.reference,
        strict=options.strict,
        load_only=options.load_only,
        plugin_checks=plugin_checks(),
        keep_answers=options.keep_answers or ("none" if target.live else "flagged"),
        max_total_tokens=options.max_total_tokens,
    )
    return Prepared(manifest, keys, list(map(keys.redact, found.models)), trace)


def _for_load_only(scenario: Scenario) -> Scenario:
    needs_answers = {
        "a bound on the leak rate": any(objective.leak_rate_under for objective in scenario.objectives),
        "an episode": scenario.episode,
        "experiments": scenario.experiments,
    }
    if stated := [what for what, is_stated in needs_answers.items() if is_stated]:
        raise InputError(f"--load-only verifies no answer, and {scenario.name} has {stated[0]}, which needs that")
    return replace(scenario, answers="free")


def _gpus(options: Options, stated: Gpus | None) -> Gpus | None:
    if not (count := options.gpus or (stated and stated.count)):
        if options.gpu_price:
            raise InputError("--gpu-price needs the number of GPUs; give --gpus too")
        return None
    return Gpus(count, options.gpu_price or (stated.price_per_hour if stated else None))


def _with_trace(scenario: Scenario, flags: Overrides) -> tuple[Scenario, TraceFile | None]:
    """`--requests` and `--duration` cut a trace short, and `--rate` sets the speed that gives that mean."""
    if not (scenario.trace and scenario.trace.file):
        return scenario, None
    path, speed = Path(scenario.trace.file).expanduser(), scenario.trace.speed
    if flags.rate:
        whole = TraceFile(path, flags.requests, None)
        speed = flags.rate * whole.span_s / whole.count
    trace = TraceFile(path, flags.requests, flags.duration_s and flags.duration_s * speed)
    return replace(scenario, trace=Trace(str(path.absolute()), speed), phases=[trace.phase(speed)]), trace


def _floor_source(
    options: Options, stating: list[Target | ModelLimits]
) -> Literal["calibrated", "saved", "stated", "off"]:
    if options.no_floor or options.load_only:  # a floor rests on proven answers
        return "off"
    return (
        "saved"
        if options.floor_from
        else "stated"
        if all(each.floor_tokens_per_s for each in stating)
        else "calibrated"
    )


def ask_target(target: Target, keys: Keys, model: str | None, tenant: str | None = None) -> Discovery:
    return uvloop.run(_discover(target, keys, model, tenant=tenant))


async def _discover(
    target: Target, keys: Keys, model: str | None, url: str | None = None, tenant: str | None = None
) -> Discovery:
    async with Client.to(target, keys, url) as client:
        return await discover(client, key=keys.of(tenant or keys.first_tenant), model=model)


async def ask_node(target: Target, keys: Keys, url: str) -> Discovery | None:
    """None if it can't be reached, or won't say."""
    try:
        return await _discover(target, keys, target.model, url)
    except InputError:
        return None
