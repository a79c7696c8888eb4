"""Describes what a run would send and break: for `firedamp plan`, and for consent."""

from collections.abc import Iterator
from statistics import fmean

from msgspec.structs import replace

from firedamp.chaos import access, nodes, schedule
from firedamp.chaos.fault import FaultKind, NodeFaultKind, ScheduledFault, kind_named
from firedamp.chaos.schedule import Due
from firedamp.chaos.sender import reference_tokens
from firedamp.commands.forecast import forecast, leak_bounds, task_trials
from firedamp.experiments import known_answers, reuse
from firedamp.experiments.isolation import describe_isolation
from firedamp.experiments.prefixes import prefix_tokens
from firedamp.judge.checks.boundary import CacheIsolationJudge
from firedamp.record.manifest import Costs, Manifest
from firedamp.runner import calibration, task_choice
from firedamp.runner.consent import hazards
from firedamp.spec import units
from firedamp.spec.text import seconds
from firedamp.traffic import costs
from firedamp.traffic.recipes import MIN_PROMPT_TOKENS, Recipes
from firedamp.traffic.tasks import TRIED_TOKENS
from firedamp.traffic.traces.trace_file import TraceFile

_MOST_GROUPS_SHOWN = 50


def describe(manifest: Manifest, trace: TraceFile | None = None, *, with_rounds: bool = True) -> Iterator[str]:
    scenario, target, recipes = manifest.scenario, manifest.target, Recipes(manifest)
    tenants = f"{len(scenario.tenants)} tenant(s)"
    yield f"{scenario.name} on {target.shown_url} ({target.model}), {tenants}, seed {manifest.seed}:"
    if manifest.load_only:
        yield "  answers are NOT verified (--load-only)"
    prompt_total = output_total = 0.0
    if manifest.floor == "calibrated":
        prompt_total = calibration.REPEATS * sum(calibration.lengths(manifest))
        yield f"  calibration: about {prompt_total:,.0f} prompt tokens"
    if trials := task_trials(manifest):
        prompt_total, output_total = prompt_total + sum(trials), len(trials) * TRIED_TOKENS
        yield f"  {describe_trials(manifest)}"
    if manifest.corpus:
        counting = sum(costs.with_passages(manifest.costs, manifest.corpus.passages).passages)
        prompt_total += (counting := counting + len(manifest.corpus.passages) * MIN_PROMPT_TOKENS)
        yield f"  counting {len(manifest.corpus.passages)} passages of the corpus: about {counting:,.0f} prompt tokens"
    if manifest.models:
        prompt_total, output_total = (total * (1 + len(manifest.models)) for total in (prompt_total, output_total))
        yield f"  and as much again for each of {', '.join(manifest.models)}"
    open_ended = False
    forecasts = [forecast(manifest, at, trace) for at in range(len(scenario.phases))]
    for at, phase in enumerate(scenario.phases):
        sample = forecasts[at].sample
        prompt, output = fmean(r.prompt_tokens for r in sample), fmean(r.output_tokens for r in sample)
        requests = forecasts[at].requests
        open_ended |= requests is None
        prompt_total += (requests or 0) * prompt
        output_total += (requests or 0) * output
        count = "requests" if requests is None else f"{requests:,.0f} requests"
        pace = f", {phase.concurrency}{' sessions' if scenario.sessions else ''} at a time" if phase.concurrency else ""
        span = f", for {seconds(phase.duration_s)}" if phase.duration_s else ""
        yield (
            f"  {phase.name}: {count}{pace}{span}; {prompt:,.0f} prompt and {output:,.0f} output tokens on average, "
            f"the longest up to {max(recipes.longest_in(at), *(r.prompt_tokens for r in sample)):,}"
        )
    cost = ""
    if price := target.price:
        money = (prompt_total * price.per_million_prompt_tokens + output_total * price.per_million_output_tokens) / 1e6
        cost = f", costing about {money:,.2f} at the target's prices"
    more = ", plus as many as the target can answer in the phases with no count" if open_ended else ""
    yield f"In all: about {prompt_total:,.0f} prompt and {output_total:,.0f} output tokens{cost}{more}."
    if scenario.duration_s:
        yield f"Time: {seconds(scenario.duration_s)}, after set-up."
    yield describe_budget(manifest)
    if with_rounds and (each := round_tokens(manifest)):
        yield f"Only after wrong answers, rounds that look for their cause come on top: {describe_rounds(each)}."
    if scenario.retries:
        yield f"Retries may make each request up to {scenario.retries.attempts}."
    yield from leak_bounds(manifest, forecasts)
    yield from describe_sharing(manifest)
    yield from describe_isolation(manifest)
    if manifest.plan:
        yield from _faults(manifest)
    if found := hazards(manifest):
        yield (
            f"This run includes {', '.join(found)}, which can wedge a replica or surface real customers' text. "
            "It is for deployments that you operate."
        )


def describe_trials(manifest: Manifest) -> str:
    usual, slipping = (sum(task_trials(manifest, slipping=each)) for each in (False, True))
    more = f", and {slipping:,} or more for a model that slips" if slipping > usual else ""
    return f"trials that choose the tasks: about {usual:,} prompt tokens{more}"


def round_tokens(manifest: Manifest) -> int:
    """Estimates a round of known answers for a model that can do every task. It is 0 if the run would send none."""
    if not (lengths := task_choice.lengths(manifest)):
        return 0
    able = replace(manifest, tasks=manifest.reference.tasks if manifest.reference else dict.fromkeys(lengths, "lines"))
    applies = known_answers.KnownAnswers.applies_to(able)
    return known_answers.tokens_a_round(known_answers.long_tokens(able)) if applies else 0


def describe_rounds(each_tokens: int) -> str:
    usual, most = known_answers.USUAL_ROUNDS, known_answers.MOST_ROUNDS
    return f"usually {usual} and at most {most}, of about {each_tokens:,} prompt tokens each"


def describe_budget(manifest: Manifest) -> str:
    budget = manifest.max_total_tokens
    return f"It stops at {budget:,} tokens." if budget else "No token budget is set (--max-total-tokens)."


def describe_sharing(manifest: Manifest) -> Iterator[str]:
    scenario, target, audits = manifest.scenario, manifest.target, manifest.reuse_audits
    if audits:
        limit = reference_tokens(manifest)
        prompts, most = map(sum, zip(*(reuse.prompts_an_audit(manifest, audit) for audit in audits), strict=True))
        tokens = prefix_tokens(manifest, limit)
        conditions = ", ".join(dict.fromkeys(audit.condition for audit in audits))
        yield (
            f"Reuse audits, on top ({conditions}): about {prompts:,} prompts of about {tokens:,} tokens, and up to "
            f"{most:,} where hits are unclear."
        )
        if any(audit.condition == "eviction" for audit in audits):
            yield f"  Each flood for eviction is {reuse.FLOOD_POOLS * reuse.cache_tokens(manifest, limit):,.0f} tokens."
    elif scenario.reuse_audit:
        yield f"Sharing boundary: {CacheIsolationJudge([], manifest).result().detail}."
    for at, phase in enumerate(scenario.phases):
        if phase.change:
            runs = ", ".join(f"access.{name} for {tenant}" for name, tenant in access.steps(manifest, at))
            stays_revoked = phase.change.revoke and not target.access.restore
            final = " The key stays revoked: the target has no access.restore." if stays_revoked else ""
            yield f"As {phase.name} begins, {phase.change}{f', by running {runs}' if runs else ''}.{final}"


def _faults(manifest: Manifest) -> Iterator[str]:
    manifest = replace(manifest, costs=Costs(error_share=0))  # as it will nearly be, once the probes have run
    assert manifest.plan
    plan, groups = manifest.plan, schedule.fault_groups(manifest)
    for backend in nodes.backends():
        yield from backend.describe_reach(plan.faults, manifest.target)
    yield f"Faults of {plan.name}, whose own traffic comes on top:"
    for due, members in groups[:_MOST_GROUPS_SHOWN]:
        for scheduled in members:
            fault = scheduled.fault
            when = f"{_span(fault.at, manifest)} into that" if fault.overlap else f"at {_when(due, manifest)}"
            yield f"  {when}, for {_span(fault.lasts, manifest)}: {fault.kind} {_what(scheduled, manifest)}"
    if rest := groups[_MOST_GROUPS_SHOWN:]:
        names = sorted({node.name for group in rest for scheduled in group.members for node in scheduled.nodes})
        yield f"  and {len(rest):,} more" + (f", on {', '.join(names)}" if names else "")
    yield (
        f"Each waits up to {seconds(manifest.target.recover_within_s)} for recovery from the last, "
        "and the load goes on until all are done."
    )
    if any(fault.on_nodes for fault in plan.faults):
        yield f"Blast radius: {plan.blast_radius.leave_standing} node(s) of each role stay up."
    if plan.stop_when.forbidden:
        yield "It heals and stops at the first forbidden answer."
    if share := plan.stop_when.useful_share_under:
        yield f"It heals and stops if under {share:.0%} of the last {plan.stop_when.over_requests} requests are useful."


def _span(text: str, manifest: Manifest) -> str:
    value, is_share = units.moment(text)
    duration_s = manifest.scenario.duration_s
    return text if is_share and not duration_s else seconds(value * (duration_s or 0) if is_share else value)


def _when(due: Due, manifest: Manifest) -> str:
    if due.seconds:
        return f"{seconds(due.seconds)} into {manifest.scenario.phases[due.phase].name}"
    duration_s = manifest.scenario.duration_s
    return seconds(due.share * duration_s) if duration_s else f"{due.share:.0%} of the workload"


def _what(scheduled: ScheduledFault, manifest: Manifest) -> str:
    kind = kind_named(scheduled.fault.kind, FaultKind)
    words = kind.describe(scheduled.fault, manifest)
    if isinstance(kind, NodeFaultKind):
        return f"{kind.describe_nodes(scheduled.fault, ', '.join(map(nodes.describe, scheduled.nodes)))}, {words}"
    return words
