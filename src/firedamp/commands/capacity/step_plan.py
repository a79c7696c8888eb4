"""Turns a scenario into the steps of a search: its main phase at a rate or as so many sessions, after a warm-up."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from firedamp.chaos.steady_injector import steady_plan
from firedamp.record.manifest import KNOWN_ANSWERS, Manifest
from firedamp.runner.preparation import Prepared
from firedamp.spec.command_options import Search
from firedamp.spec.errors import InputError
from firedamp.spec.objectives import Objective
from firedamp.spec.scenario import MAX_CONCURRENCY, Phase
from firedamp.spec.workloads import Trace
from firedamp.traffic.mix import Mix
from firedamp.traffic.recipes import Recipes
from firedamp.traffic.traces import trace_file

FIRST_RATE, FIRST_SESSIONS = 2.0, 4
_FIRST_TOKEN_S, _PROMPT_TOKENS_PER_S, _OUTPUT_TOKENS_PER_S = 2, 5000, 10  # the default objective


class StepTrace(trace_file.TraceFile):
    """The head of a trace, with blocks of this step's own: an earlier step has left its own in the cache."""

    def __init__(self, path: Path, rows: int, step: int) -> None:
        super().__init__(path, rows, None)
        self._step = step
        self.wanted = True

    def requests(self, every: int = 1) -> Iterator[trace_file.Request]:
        for row in itertools.takewhile(lambda _: self.wanted, super().requests(every)):
            yield row._replace(shared=[each._replace(id=each.id + self._step) for each in row.shared])


def resolved(search: Search, stated: Manifest) -> Search:
    scenario = stated.scenario
    main = scenario.phases[scenario.main_phase]
    if scenario.sessions:
        if not search.is_closed_loop and (search.first_rate or search.max_rate != Search().max_rate):
            raise InputError(f"{scenario.name} has sessions, which are counted: give --concurrency, and no rate")
        most = min(search.max_rate, MAX_CONCURRENCY)
        first = min(search.first_rate or (1 if search.draws_curve else main.concurrency or FIRST_SESSIONS), most)
        warm_up_s = search.warm_up_s or max(search.step_s / 4, 2 * scenario.sessions.think_time_s)
        return replace(search, first_rate=first, max_rate=most, warm_up_s=warm_up_s, counts_sessions=True)
    if search.counts_sessions:
        raise InputError(
            f"{scenario.name} has no sessions, so capacity sets a rate; to sweep concurrency, give --curve"
        )
    rate = search.first_rate or min(main.mean_rate or FIRST_RATE, search.max_rate)
    if search.draws_curve:
        if scenario.trace:
            raise InputError("a trace has its own pace, so --curve can't sweep its concurrency")
        rate, search = search.first_rate or 1, replace(search, max_rate=min(search.max_rate, MAX_CONCURRENCY))
    talk = scenario.conversations
    talk_s = talk.think_time_s * (max(talk.turns) - 1) if talk else 0.0
    return replace(search, first_rate=rate, warm_up_s=search.warm_up_s or max(search.step_s / 4, talk_s))


def default_objective(manifest: Manifest) -> Objective:
    first_token_s = _FIRST_TOKEN_S + Recipes(manifest).longest_prompt // _PROMPT_TOKENS_PER_S
    if manifest.scenario.stream_share:
        return Objective(first_token_s=first_token_s)
    longest = max(sizes.output.longest for sizes in Mix(manifest).all_sizes())
    return Objective(total_s=first_token_s + math.ceil(longest / _OUTPUT_TOKENS_PER_S))


def left_out(stated: Manifest) -> Iterator[str]:
    scenario = stated.scenario
    if len(scenario.phases) > 1:
        yield f"the scenario's phases other than {scenario.phases[scenario.main_phase].name}"
    if others := [condition for condition in scenario.reuse_audit if condition != "calm"]:
        yield f"the scenario's reuse audits other than calm ({', '.join(others)})"
    if any(objective.leak_rate_under for objective in scenario.objectives):
        yield "the scenario's bound on the leak rate"
    if any(objective.output_tokens_per_s for objective in scenario.objectives):
        yield "the scenario's objective of output tokens a second"
    if stated.plan and any(objective.calm_only for objective in scenario.objectives):
        yield "the scenario's calm_only objectives"
    if scenario.drift:
        yield "drift"


def shaped(stated: Manifest, search: Search) -> Manifest:
    """Makes the manifest that every step has, at its own rate."""
    assert search.warm_up_s
    scenario = stated.scenario
    main = scenario.phases[scenario.main_phase]
    measured = Phase(
        trace_file.PHASE if scenario.trace else "measured",
        search.step_s,
        rate=search.first_rate,
        arrivals=main.arrivals,
        burst=main.burst,
        prompt_tokens=main.prompt_tokens,
        output_tokens=main.output_tokens,
        weights=main.weights,
    )
    scenario = replace(
        scenario,
        phases=[replace(measured, name="warm-up", duration_s=search.warm_up_s, warm_up=True), measured],
        answers="known" if scenario.answers == "known" else "free",
        hazards=[*dict.fromkeys([*scenario.hazards, "flood"])],
        reuse_audit=["calm"],
        drift=None,
    )
    plan = stated.plan and steady_plan(stated.plan, stated.target, search.warm_up_s + search.step_s)
    objectives = [
        replace(objective, leak_rate_under=None, output_tokens_per_s=None)
        for objective in scenario.objectives
        if objective.bounds_requests and not (plan and objective.calm_only)
    ]
    objectives = objectives or [default_objective(replace(stated, scenario=scenario))]
    return replace(stated, scenario=replace(scenario, objectives=objectives), plan=plan)


def free_unless_checked(prepared: Prepared) -> Prepared:
    """Sets free writing for a model that can do no task. An echo would flatter speculative decoding for nothing."""
    manifest = prepared.manifest
    if set(manifest.tasks.values()) & set(KNOWN_ANSWERS):
        return prepared
    return prepared._replace(manifest=replace(manifest, scenario=replace(manifest.scenario, answers="free")))


def at_rate(prepared: Prepared, search: Search, rate: float, step: int) -> Prepared:
    """A trace gives as many of its first rows as the step has arrivals, at the speed that gives them this mean."""
    manifest, scenario = prepared.manifest, prepared.manifest.scenario
    closed = {"rate": None, "concurrency": round(rate), "arrivals": "constant", "burst": 1}
    warm_up, measured = (replace(p, **closed if search.is_closed_loop else {"rate": rate}) for p in scenario.phases)
    if scenario.trace and scenario.trace.file:
        trace = StepTrace(Path(scenario.trace.file), math.ceil(rate * search.step_s), step)
        measured = replace(measured, duration_s=trace.count / rate)
        scenario = replace(scenario, trace=Trace(scenario.trace.file, rate * trace.span_s / trace.count))
        prepared, manifest = prepared._replace(trace=trace), replace(manifest, trace=trace.facts)
    return prepared._replace(manifest=replace(manifest, scenario=replace(scenario, phases=[warm_up, measured])))
