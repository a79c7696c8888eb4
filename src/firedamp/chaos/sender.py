"""Sizes and sends the requests of faults and of recovery probes, on a driver."""

import asyncio
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from firedamp.drive.driver import Driver
from firedamp.drive.exchange import Exchange
from firedamp.judge.floor import fastest_s
from firedamp.record.manifest import Calibration, Manifest
from firedamp.record.rows import Recipe, Record
from firedamp.spec.lengths import Lengths
from firedamp.spec.plan import Fault
from firedamp.spec.target import Node
from firedamp.traffic.recipes import MIN_PROMPT_TOKENS, Recipes

_POLL_S = 0.005
_LONGEST_HOLD_TOKENS = 8192


class Proof(NamedTuple):
    """Whether a fault was seen to take effect. If it was not, the run can't pass."""

    took_effect: bool
    detail: str
    not_covered: tuple[str, ...] = ()


@dataclass(frozen=True)
class FaultContext:
    """What the run has learnt so far, and what it asks of one fault."""

    name: str
    fault: Fault
    hold_s: float
    calibration: Calibration
    slowest_calm_s: float
    nodes: Sequence[Node] = ()  # as they are now, since pods come and go
    has_traffic: bool = False  # an episode is under way, so no probe need be put in flight


def reference_tokens(manifest: Manifest) -> int:
    """Returns the length by which faults size their prompts: the target's limit, or else the workload's longest."""
    return manifest.target.limits.tokens or 4 * Recipes(manifest).longest_prompt


def prompt_tokens(fault: Fault, manifest: Manifest, share: float) -> int:
    if fault.prompt_tokens:
        return Lengths(fault.prompt_tokens, manifest.target.limits).longest
    return max(MIN_PROMPT_TOKENS, round(share * reference_tokens(manifest)))


def describe_prompts(fault: Fault, manifest: Manifest, share: float) -> str:
    return f"prompts of {prompt_tokens(fault, manifest, share):,} tokens"


def hold_tokens(manifest: Manifest) -> int:
    """Returns an output length that is enough to keep a request open."""
    return min(_LONGEST_HOLD_TOKENS, reference_tokens(manifest) // 4)


async def until(condition: Callable[[], object], within_s: float) -> bool:
    give_up_at = time.monotonic() + within_s
    while not (held := bool(condition())) and time.monotonic() < give_up_at:
        await asyncio.sleep(_POLL_S)
    return held


def ended(exchange: Exchange) -> bool:
    return exchange.done.done()


def answering(exchange: Exchange) -> bool:
    return exchange.parser.answering and not ended(exchange)


def replies(records: Iterable[Record]) -> str:
    """Counts the replies in words, such as `3 refused (length), 1 answered`."""

    def reply(record: Record) -> str:
        if record.answer_chars or record.reasoning_chars:
            return "answered"
        return f"refused ({record.refusal.replace('_', ' ')})" if record.refusal else "unanswered"

    return ", ".join(f"{count} {name}" for name, count in Counter(map(reply, records)).most_common())


class Sender:
    """Sends one fault's marked requests as each tenant in turn. On leaving, it hangs up on those that it holds."""

    def __init__(self, driver: Driver, context: FaultContext) -> None:
        self.driver = driver
        self.manifest = driver.manifest
        self.context = context
        self._ends_at = time.monotonic() + context.hold_s
        self._tenants = itertools.cycle(driver.manifest.lasting_tenants)
        self._held: set[Exchange] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for exchange in self._held:
            exchange.hang_up()

    @property
    def time_left(self) -> bool:
        return time.monotonic() < self._ends_at

    def tokens(self, share: float) -> int:
        return prompt_tokens(self.context.fault, self.manifest, share)

    def recipe(self, tokens: int, output_tokens: int | None = None, **fields: Any) -> Recipe:
        """Makes the recipe of a marked request. With `output_tokens`, its answer is padded to that length."""
        recipes = self.driver.recipes
        fields = {"role": "fault", "tenant": next(self._tenants), "sent_by": self.context.name} | fields
        return recipes.chosen(
            self.driver.serial(),
            prompt_tokens=tokens,
            output_tokens=output_tokens or recipes.answer_tokens,
            padding=self.manifest.padding if output_tokens else [],
            **fields,
        )

    def launch(self, recipe: Recipe) -> Exchange:
        return self.driver.launch(recipe)

    def again(self, recipe: Recipe, **fields: Any) -> Exchange:
        return self.launch(self.driver.recipes.again(recipe, self.driver.serial(), **fields))

    def hold(self, recipe: Recipe) -> Exchange:
        exchange = self.launch(recipe)
        self._held.add(exchange)
        exchange.done.add_done_callback(lambda _: self._held.discard(exchange))
        return exchange

    def expected_s(self, tokens: int) -> float | None:
        """Returns how long a cold prompt takes at best, where the run has calibrated."""
        seconds = float(fastest_s(self.context.calibration, tokens))
        return None if math.isnan(seconds) else seconds

    async def prefill_s(self, tokens: int) -> float:
        """Returns how long a prefill takes: as calibrated, or else as timed now."""
        if (expected_s := self.expected_s(tokens)) is not None:
            return expected_s
        (record,) = await self.settle([self.launch(self.recipe(tokens))])
        return record.first_token_s or 0.0

    def patience_s(self, tokens: int) -> float:
        """Returns how long to wait for so many prompt tokens. Deadlines are paused in a fault, so can't end a wait."""
        expected_s = self.expected_s(tokens)
        if expected_s is None:
            return self.manifest.scenario.deadline.seconds(tokens, 0)
        return 5 + 3 * (expected_s + self.context.slowest_calm_s)

    async def settle(self, exchanges: list[Exchange], patience: float = 1) -> list[Record]:
        """Waits a bounded time for the requests to end. Any still open stay so, and are judged like all others."""
        if exchanges:
            tokens = sum(exchange.record.prompt_tokens for exchange in exchanges)
            await asyncio.wait([exchange.done for exchange in exchanges], timeout=patience * self.patience_s(tokens))
        return [exchange.record for exchange in exchanges]
