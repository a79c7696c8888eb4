"""Decides whether a run may go ahead, and whether to ask first."""

from collections.abc import Iterator

from firedamp.chaos.access import all_steps
from firedamp.record.manifest import Manifest
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys
from firedamp.traffic.mix import Mix
from firedamp.traffic.recipes import MIN_PROMPT_TOKENS, TICKET_TOKENS, Recipes


def hazards(manifest: Manifest) -> list[str]:
    """Names what in this run can wedge a replica or surface real customers' text."""
    found: list[str] = list(manifest.scenario.hazards)
    for each in manifest.by_model().values():
        if (limit := each.target.limits.tokens) and Recipes(each).longest_prompt > limit:
            found.append("edge-search")
    found += ["flood"] if any(audit.condition == "eviction" for audit in manifest.reuse_audits) else []
    found += ["access-change"] if any(all_steps(manifest)) else []
    found += [fault.kind for fault in manifest.plan.faults] if manifest.plan else []
    return list(dict.fromkeys(found))


def check_allowed(manifest: Manifest) -> None:
    target = manifest.target
    if target.live and manifest.plays_episodes:
        raise InputError(
            "the target is live, and episodes look for races that wedge a replica or surface real customers' text; "
            "play them on a deployment that has no users"
        )
    if target.live and (barred := [name for name in hazards(manifest) if name not in target.allow]):
        raise InputError(
            f"the target is live, and this run includes: {', '.join(barred)}. "
            "Only 'allow' in the target's file permits these, each by name"
        )


def must_ask(manifest: Manifest, *, own_lab: bool) -> bool:
    return not own_lab and (not manifest.target.is_on_loopback or manifest.plan is not None or any(all_steps(manifest)))


def warnings(manifest: Manifest, keys: Keys) -> Iterator[str]:
    mix = Mix(manifest)
    shortest = min(sizes.output.shortest for sizes in mix.all_sizes())
    if shortest < TICKET_TOKENS:
        yield (
            f"Outputs as short as {shortest} tokens may cut the ticket off, which leaves answers unproven; "
            f"ask for {TICKET_TOKENS} or more."
        )
    if min(sizes.prompt.shortest for sizes in mix.all_sizes()) < MIN_PROMPT_TOKENS:
        yield f"Prompts under {MIN_PROMPT_TOKENS} tokens can't hold their marks, and will be lengthened."
    if keys.unused:
        yield f"The scenario has too few tenants to use every key; left out: {', '.join(keys.unused)}."
