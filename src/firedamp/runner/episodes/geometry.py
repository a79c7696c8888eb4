"""Measures the idle target's speeds, and finds its page size from its counts of cached tokens."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

from firedamp.drive.driver import Driver
from firedamp.drive.sources import Batch
from firedamp.judge.edge import safe_length
from firedamp.record.hunt import Geometry
from firedamp.record.rows import Part, Record
from firedamp.spec.episode import SHORT_OUTPUT_TOKENS, SHORT_PROMPT_TOKENS
from firedamp.traffic import costs
from firedamp.traffic.episodes import GEOMETRY
from firedamp.traffic.recipes import TICKET_TOKENS

_LONGEST_WITH_NO_LIMIT = 8192
_CLEAR_PREFILL_S, _GROWTH = 0.3, 4
_REPEATS = 2
_BATCH, _EPISODES_AT_ONCE = 4, 3
_PREFIX_TOKENS = 300  # more than the largest page
_LARGEST_PAGE_TOKENS = 256
_LEAST_HIT_TOKENS = 128  # of that prefix, under any size of page
_MOST_SENDS = 4  # where a router ignores the session's header
_COUNTED_OUTPUT_TOKENS = 4
_LEAST_TOKEN_S = 1e-4


@dataclass
class MeasureGeometry:
    calibrated_tokens: int

    async def play(self, driver: Driver) -> Geometry:
        guess, padding = Geometry(), driver.manifest.padding
        most = safe_length(0.8 * (driver.manifest.target.limits.tokens or _LONGEST_WITH_NO_LIMIT))
        short_tokens = long_tokens = min(SHORT_PROMPT_TOKENS, most // 2)
        shorts = [await _send(driver, short_tokens, SHORT_OUTPUT_TOKENS, padding=padding) for _ in range(_REPEATS)]
        short_s = long_s = _soonest_s(shorts) or guess.prefill_s(short_tokens)
        # Prefill must stand well out of the noise, or every length and time that is drawn would be far off.
        while long_tokens < most and long_s < max(_CLEAR_PREFILL_S, 2 * short_s):
            tokens = min(most, _GROWTH * long_tokens)
            if not (timed_s := _soonest_s([await _send(driver, tokens, TICKET_TOKENS) for _ in range(_REPEATS)])):
                break
            long_tokens, long_s = tokens, timed_s
        token_s = max(long_s - short_s, long_s / 4) / max(long_tokens - short_tokens, long_tokens / 2)
        gaps_s = [
            (each.last_token_s - each.first_token_s) / (each.server_output_tokens or each.output_tokens)
            for each in shorts
            if each.first_token_s and each.last_token_s
        ]
        gap_s = max(_LEAST_TOKEN_S, min(gaps_s, default=guess.output_token_s))
        overhead_s = max(0.0, short_s - short_tokens * token_s)
        batch = (_send(driver, short_tokens, SHORT_OUTPUT_TOKENS, padding=padding) for _ in range(_BATCH))
        together_s, alone_s = (max(r.total_s or 0 for r in each) for each in (await asyncio.gather(*batch), shorts))
        at_once = _EPISODES_AT_ONCE if together_s < _BATCH / 2 * alone_s else 1
        return Geometry(overhead_s, token_s, gap_s, at_once, *await _page_and_opening(driver), self.calibrated_tokens)


def _soonest_s(records: list[Record]) -> float | None:
    return min((record.first_token_s for record in records if record.first_token_s), default=None)


async def _send(driver: Driver, prompt_tokens: int, output_tokens: int, **fields: Any) -> Record:
    fields |= {"sent_by": GEOMETRY, "trial": driver.serial(), "arm": "flood"}
    tenant = driver.manifest.lasting_tenants[0]
    recipe = driver.recipes.chosen(driver.serial(), tenant, "audit", prompt_tokens, output_tokens, **fields)
    recipe.new_tokens = 0
    return (await Batch([recipe]).play(driver))[-1]


async def _cached_tokens(driver: Driver, prefix_tokens: int) -> int:
    """Sends prompts with a new prefix of this length until one meets it, and returns how much of that was cached."""
    tenant, document = driver.manifest.lasting_tenants[0], driver.serial()
    prefix = costs.sized(driver.manifest, Part("shared", document, tenant), prefix_tokens)
    for sent in range(_MOST_SENDS):
        record = await _send(driver, 1, _COUNTED_OUTPUT_TOKENS, parts=[prefix], session=document, stream=False)
        if sent and (record.server_cached_tokens is None or record.server_cached_tokens >= _LEAST_HIT_TOKENS):
            break
    return record.server_cached_tokens or 0


async def _page_and_opening(driver: Driver) -> tuple[int | None, int]:
    """Finds the shortest prefix at which more is cached. What is cached there is exactly what the two prompts share."""
    if (least := await _cached_tokens(driver, _PREFIX_TOKENS)) < _LEAST_HIT_TOKENS:
        return None, 0
    low, step = 0, 1
    while (cached := await _cached_tokens(driver, _PREFIX_TOKENS + step)) <= least:
        if step >= _LARGEST_PAGE_TOKENS:
            return None, 0
        low, step = step, 2 * step
    high = step
    while high - low > 1:
        middle = (low + high) // 2
        if (there := await _cached_tokens(driver, _PREFIX_TOKENS + middle)) > least:
            high, cached = middle, there
        else:
            low = middle
    # Two codes that happen to begin alike add a token, which matters only to a page of one.
    return math.gcd(least, cached) if cached - least > 2 else 1, cached - _PREFIX_TOKENS - high
