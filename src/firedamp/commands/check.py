"""Sets `check` up from what the target and its nodes say of themselves, before any prompt is sent."""

import asyncio
import math
from collections.abc import Iterator
from typing import get_args

import uvloop
from msgspec.structs import replace

from firedamp.commands.forecast import task_trials
from firedamp.commands.plan import describe_budget, describe_rounds, describe_sharing, describe_trials, round_tokens
from firedamp.experiments.check_parts import LOAD, part_names
from firedamp.experiments.edge_search import MOST_TOKENS
from firedamp.experiments.experiment import in_order
from firedamp.experiments.isolation import describe_isolation
from firedamp.experiments.known_answers import USUAL_ROUNDS, KnownAnswers
from firedamp.experiments.tool_calls import ToolCalls
from firedamp.experiments.work import likely_limit
from firedamp.judge.checks.audit import advice
from firedamp.judge.stats.odds import edge_repeats, miss_chance
from firedamp.record.manifest import EDGE_SEARCH, REUSE, Api, Audit, Manifest
from firedamp.runner.options import Options
from firedamp.runner.other_apis import other_apis
from firedamp.runner.preparation import Prepared, ask_node
from firedamp.runner.targets import recovery_s
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys
from firedamp.spec.lengths import Spread
from firedamp.spec.redaction import shown_url
from firedamp.spec.scenario import Isolation, Phase, ReuseCondition
from firedamp.spec.target import Target
from firedamp.spec.text import seconds
from firedamp.wire.discovery import Discovery

MIN_CONTEXT_TOKENS = 512
_SECONDS_A_MILLION = (12, 400)


async def _ask_all(target: Target, keys: Keys, urls: list[str]) -> list[Discovery | None]:
    return await asyncio.gather(*(ask_node(target, keys, url) for url in urls))


def survey(prepared: Prepared, options: Options) -> Prepared:
    manifest, target = prepared.manifest, prepared.manifest.target
    if (target.limits.tokens or math.inf) < MIN_CONTEXT_TOKENS:
        raise InputError(f"check needs a context and a pool of {MIN_CONTEXT_TOKENS} tokens or more, to hold its marks")
    engines = [node for node in target.nodes if node.url and node.role != "router"]
    front, *found = uvloop.run(_ask_all(target, prepared.keys, [target.url, *(node.url or "" for node in engines)]))
    told = {node.name: each for node, each in zip(engines, found, strict=True) if each}
    for node in engines:
        if node.name not in told:
            url = shown_url(node.url or "")
            options.watcher.say(f"Warning: {node.name} can't be reached at {url}, so its pool is unknown.")
    pools = {name: each.pool_tokens for name, each in told.items() if each.pool_tokens}
    prefills = [node.name for node in target.nodes if node.role in ("prefill", "engine")]
    replicas = options.replicas or max(1, len(prefills))
    pool = target.pool_tokens
    if pool and pool not in pools.values():
        pools["the target"] = pool
    if replicas > 1 and not options.pool_tokens and pool == (front and front.pool_tokens):
        # A router tells of one replica's pool. An answer is surely wrong only beyond the largest of them all.
        known = [pools[name] for name in prefills if name in pools]
        pool = max(known) if len(known) >= replicas else None
    versioned = next((each for each in told.values() if each.version), None) if not manifest.engine_version else None
    longest = max(512, min([target.limits.tokens or 1 << 14, *pools.values()]) // 16)
    left_out = {name: "--only left it out" for name in part_names() if options.only and name not in options.only}
    left_out |= dict.fromkeys(options.skip, "--skip left it out")
    manifest = replace(
        manifest,
        scenario=replace(
            manifest.scenario,
            name="check",
            hazards=[] if EDGE_SEARCH in left_out else ["flood", "edge-search"],
            prompt_tokens=Spread(uniform=["300", str(min(longest, (target.limits.tokens or longest * 2) // 2 + 50))]),
            stream_share=0.75,
            reuse_audit=[] if REUSE in left_out else list(get_args(ReuseCondition)),
            experiments=list(get_args(Isolation)),
            phases=[Phase("mixed-load", requests=16, concurrency=4)],
        ),
        target=replace(
            target,
            pool_tokens=pool,
            recover_within_s=recovery_s(target, options),
        ),
        engine=versioned.engine if versioned else manifest.engine,
        engine_version=prepared.keys.redact(versioned.version or "") if versioned else manifest.engine_version,
        audit=Audit(
            replicas=replicas,
            repeats=edge_repeats(replicas),
            left_out=left_out,
            only=list(options.only),
            keep_going=options.keep_going,
            within_s=options.within_s,
            into_edge=options.into_edge,
            pools=pools,
            auto_truncate=any(each and each.auto_truncate for each in (front, *found)),
            single_servers=all(each and each.single_server for each in found or [front]),
        ),
    )
    return prepared._replace(manifest=manifest)


def describe_audit(manifest: Manifest) -> Iterator[str]:
    assert manifest.audit
    audit, target, context = manifest.audit, manifest.target, manifest.target.context_tokens
    advertised = f"advertises a context of {context:,} tokens" if context else "doesn't state its context"
    yield f"{target.shown_url} ({target.model}) {advertised}."
    for name, pool in audit.pools.items():
        yield f"  The pool of {name} holds {pool:,} tokens" + (f", {pool / context:.0%} of that." if context else ".")
    yield from advice(manifest)
    each_round = 0 if manifest.left_out(KnownAnswers.name) else round_tokens(manifest)
    tokens = round(_likely_tokens(manifest) + sum(task_trials(manifest)) + USUAL_ROUNDS * each_round)
    if context or manifest.left_out(EDGE_SEARCH):
        money = (
            f", about {tokens * target.price.per_million_prompt_tokens / 1e6:,.2f} at its prices"
            if target.price
            else ""
        )
        soonest, latest = (seconds(tokens * each / 1e6 + 60) for each in _SECONDS_A_MILLION)
        yield f"Cost: about {tokens:,} prompt tokens{money}, and {soonest} to {latest} at the speeds of GPU engines."
    else:
        yield (
            f"Cost: about {tokens:,} prompt tokens if its real limit is {likely_limit(manifest):,}, and more in "
            f"proportion. The search for that limit ends at {MOST_TOKENS:,} tokens."
        )
    if each_round:
        yield f"  That counts the {describe_trials(manifest)}."
        yield f"  It counts rounds of known answers too: {describe_rounds(each_round)}."
    yield from describe_sharing(manifest)
    yield from describe_isolation(manifest)
    if audit.within_s:
        yield f"It starts no part that would end much after {seconds(audit.within_s)}, and cuts short any that does."
    if audit.replicas > 1 and not manifest.left_out(EDGE_SEARCH):
        chance = miss_chance(audit.replicas, audit.repeats)
        yield f"{audit.repeats} repeats, streamed and not, each miss a bad replica {chance:.1%} of the time."
    yield describe_budget(manifest)
    if not manifest.left_out(EDGE_SEARCH):
        yield (
            "It floods the KV pool and sends prompts beyond its size, which can wedge a replica or surface real "
            "customers' text. It is for deployments that you operate."
        )


def _likely_tokens(manifest: Manifest) -> float:
    """Of every part but the known answers, as if the target served each API and made tool calls."""
    able = replace(manifest, other_apis=dict.fromkeys(other_apis(manifest), Api()))
    kinds = [kind for kind in in_order() if not manifest.left_out(kind.name)]
    applying = [kind for kind in kinds if kind is ToolCalls or (kind is not KnownAnswers and kind.applies_to(able))]
    return LOAD.prompt_tokens + sum(work.prompt_tokens for kind in applying for work in kind.work(able).values())
