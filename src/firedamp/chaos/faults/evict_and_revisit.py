"""Evict and revisit: sends documents, floods them out of the cache, and asks about them again."""

import asyncio
import itertools
from dataclasses import dataclass
from typing import Literal

from firedamp.chaos.sender import FaultContext, Proof, Sender, reference_tokens
from firedamp.drive.driver import Driver
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Recipe, Record
from firedamp.traffic.recipes import NEEDLE_TOKENS, TICKET_TOKENS

DOCUMENTS = 4
PROMPT_SHARE = 1 / 8
_FLOOD_PROMPT_SHARE = 1 / 4
_AT_ONCE = 4
_MOST_DOUBLINGS = 3


def flood_tokens(manifest: Manifest) -> int:
    """A first guess at what empties every cache. It doubles while a revisit is still warm."""
    caches = sum(node.role in ("prefill", "engine") for node in manifest.target.nodes)
    return round(1.2 * (manifest.target.pool_tokens or reference_tokens(manifest)) * max(1, caches))


@dataclass
class EvictAndRevisit:
    setting: FaultContext

    async def play(self, driver: Driver) -> Proof:
        sender = Sender(driver, self.setting)
        tokens, flood = sender.tokens(PROMPT_SHARE), flood_tokens(driver.manifest)
        depth = 0.5 if driver.recipes.answer_tokens >= NEEDLE_TOKENS else None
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
    """One at a time, so that waiting behind another is not taken for a cold start."""
    (revisit,) = await sender.settle([sender.again(document)])
    if visit.first_token_s is None or revisit.first_token_s is None:
        return None
    # Servers that don't count cache hits may say 0, so the time must agree.
    counted_cold = (revisit.server_cached_tokens or 0) < revisit.prompt_tokens / 2
    cold_s = sender.expected_s(revisit.prompt_tokens) or visit.first_token_s / DOCUMENTS
    return "cold" if counted_cold and revisit.first_token_s >= cold_s / 2 else "warm"
