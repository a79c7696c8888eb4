"""Evict and revisit: sends documents, floods them out of the cache, and asks about them again."""

import asyncio
import itertools
from typing import Literal

from firedamp.chaos.fault import TrafficFault, register_fault
from firedamp.chaos.sender import Proof, Sender, describe_prompts, reference_tokens
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Recipe, Record
from firedamp.spec.plan import Fault
from firedamp.traffic.recipes import NEEDLE_TOKENS, TICKET_TOKENS

DOCUMENTS = 4
PROMPT_SHARE = 1 / 8
_FLOOD_PROMPT_SHARE = 1 / 4
_AT_ONCE = 4
_MOST_DOUBLINGS = 3


def flood_tokens(manifest: Manifest) -> int:
    """Guesses how many tokens empty every cache. It doubles while a revisit is still warm."""
    caches = sum(node.role in ("prefill", "engine") for node in manifest.target.nodes)
    return round(1.2 * (manifest.target.pool_tokens or reference_tokens(manifest)) * max(1, caches))


@register_fault
class EvictAndRevisit(TrafficFault):
    name = "evict-and-revisit"

    def describe(self, fault: Fault, manifest: Manifest) -> str:
        prompts = describe_prompts(fault, manifest, PROMPT_SHARE)
        return f"{prompts}, around floods of {flood_tokens(manifest):,} tokens or more"

    async def inject(self, sender: Sender) -> Proof:
        tokens, flood = sender.tokens(PROMPT_SHARE), flood_tokens(sender.manifest)
        depth = 0.5 if sender.driver.recipes.answer_tokens >= NEEDLE_TOKENS else None
        cold = revisits = 0
        for attempt in itertools.count():
            documents = [sender.recipe(tokens, needle_depth=depth) for _ in range(DOCUMENTS)]
            visits = await sender.settle(list(map(sender.launch, documents)))
            warm = [await _revisit(sender, *pair) == "warm" for pair in zip(documents, visits, strict=True)]
            await _flood(sender, flood)
            after = [await _revisit(sender, *pair) for pair in zip(documents, visits, strict=True)]
            now_cold = sum(was_warm and now == "cold" for was_warm, now in zip(warm, after, strict=True))
            cold, revisits = cold + now_cold, revisits + sum(warm)
            if not sender.time_left and (cold or not revisits or attempt >= _MOST_DOUBLINGS):
                break
            if not now_cold and attempt < _MOST_DOUBLINGS:
                flood *= 2
            await asyncio.sleep(0.1)
        if not revisits:
            return Proof(False, "no document was found in a cache before the flood, so none could be evicted")
        return Proof(cold > 0, f"{cold} of {revisits} revisits were cold, after floods of up to {flood:,} tokens")


async def _flood(sender: Sender, total_tokens: int) -> None:
    tokens = round(_FLOOD_PROMPT_SHARE * reference_tokens(sender.manifest))
    waiting = iter(range(0, total_tokens, tokens))

    async def slot() -> None:
        for _ in waiting:
            exchange = sender.launch(sender.recipe(tokens, TICKET_TOKENS))
            if (await asyncio.wait([exchange.done], timeout=sender.patience_s(_AT_ONCE * tokens)))[1]:
                return

    await asyncio.gather(*(slot() for _ in range(_AT_ONCE)))


async def _revisit(sender: Sender, document: Recipe, visit: Record) -> Literal["warm", "cold"] | None:
    """Tells whether a document is cached. It is sent alone, so that a wait in a queue is not taken for a miss."""
    (revisit,) = await sender.settle([sender.again(document)])
    if visit.first_token_s is None or revisit.first_token_s is None:
        return None
    # Servers that don't count cache hits may say 0, so the time must agree.
    counted_cold = (revisit.server_cached_tokens or 0) < revisit.prompt_tokens / 2
    cold_s = sender.expected_s(revisit.prompt_tokens) or visit.first_token_s / DOCUMENTS
    return "cold" if counted_cold and revisit.first_token_s >= cold_s / 2 else "warm"
