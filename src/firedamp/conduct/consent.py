"""What a run is about to do, whether it may, and whether to ask first."""

import ipaddress
from collections.abc import Iterator
from statistics import fmean
from urllib.parse import urlsplit

from firedamp.chaos import kill
from firedamp.conduct import calibrating
from firedamp.record.manifest import Manifest
from firedamp.report.text import seconds
from firedamp.spec.errors import InputError
from firedamp.spec.scenario import Phase
from firedamp.traffic.recipes import TICKET_TOKENS, Recipes

_SAMPLES = 500


def hazards(manifest: Manifest) -> list[str]:
    """What in this run can wedge a replica or surface real customers' text."""
    found: list[str] = list(manifest.scenario.hazards)
    limit = manifest.target.limits.tokens
    if limit and Recipes(manifest).longest_prompt > limit:
        found.append("edge-search")
    found += [fault.kind for fault in manifest.plan.faults] if manifest.plan else []
    return list(dict.fromkeys(found))


def check_allowed(manifest: Manifest) -> None:
    target = manifest.target
    if target.live and (barred := [name for name in hazards(manifest) if name not in target.allow]):
        raise InputError(
            f"the target is live, and this run includes: {', '.join(barred)}. "
            "Only 'allow' in the target's file permits these, each by name"
        )
    for fault in manifest.plan.faults if manifest.plan else []:
        kill.victims(fault, target)


def must_ask(manifest: Manifest, *, own_lab: bool) -> bool:
    host = urlsplit(manifest.target.url).hostname or ""
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    return not own_lab and (not loopback or manifest.plan is not None)


def warnings(manifest: Manifest) -> Iterator[str]:
    shortest = min(lengths.shortest for lengths in Recipes(manifest).output_lengths)
    if shortest < TICKET_TOKENS:
        yield (
            f"Outputs as short as {shortest} tokens may cut the ticket off, which leaves answers unproven; "
            f"ask for {TICKET_TOKENS} or more."
        )


def _expected_requests(phase: Phase) -> float | None:
    """A closed loop that is bounded by time alone sends as many as the target can answer."""
    if phase.rate is None or not phase.duration_s:
        return phase.requests
    due = fmean([phase.rate, phase.rate if phase.ramp_to is None else phase.ramp_to]) * phase.duration_s
    return min(due, phase.requests or due)


def describe(manifest: Manifest) -> Iterator[str]:
    scenario, target, recipes = manifest.scenario, manifest.target, Recipes(manifest)
    yield f"{scenario.name} on {target.url} ({target.model}), as {len(scenario.tenants)} tenant(s):"
    prompt_total = output_total = 0.0
    if manifest.floor == "calibrated":
        prompt_total = calibrating.REPEATS * sum(calibrating.lengths(manifest))
        yield f"  calibration: about {prompt_total:,.0f} prompt tokens"
    open_ended = False
    for at, phase in enumerate(scenario.phases):
        sample = [recipes.workload(at, index) for index in range(min(_SAMPLES, phase.requests or _SAMPLES))]
        prompt, output = fmean(r.prompt_tokens for r in sample), fmean(r.output_tokens for r in sample)
        requests = _expected_requests(phase)
        open_ended |= requests is None
        prompt_total += (requests or 0) * prompt
        output_total += (requests or 0) * output
        count = "requests" if requests is None else f"{requests:,.0f} requests"
        pace = f", {phase.concurrency} at a time" if phase.concurrency else ""
        span = f", for {seconds(phase.duration_s)}" if phase.duration_s else ""
        yield (
            f"  {phase.name}: {count}{pace}{span}; {prompt:,.0f} prompt and {output:,.0f} output tokens on average, "
            f"the longest up to {recipes.prompt_lengths[at].longest:,}"
        )
    cost = ""
    if price := target.price:
        money = (prompt_total * price.per_million_prompt_tokens + output_total * price.per_million_output_tokens) / 1e6
        cost = f", costing about {money:,.2f} at the target's prices"
    more = ", plus as many as the target can answer in the phases with no count" if open_ended else ""
    yield f"In all: about {prompt_total:,.0f} prompt and {output_total:,.0f} output tokens{cost}{more}."
    if scenario.duration_s:
        yield f"Time: {seconds(scenario.duration_s)}, after set-up."
    budget = manifest.max_total_tokens
    yield f"It stops at {budget:,} tokens." if budget else "No token budget is set (--max-total-tokens)."
    for fault in manifest.plan.faults if manifest.plan else []:
        names = ", ".join(node.name for node in kill.victims(fault, target))
        yield f"Fault: {fault.kind} {names} at {fault.at}, for {fault.lasts}."
    if found := hazards(manifest):
        yield (
            f"This run includes {', '.join(found)}, which can wedge a replica or surface real customers' text. "
            "It is for deployments that you operate."
        )
