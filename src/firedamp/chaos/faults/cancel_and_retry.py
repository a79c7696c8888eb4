"""Cancel and retry: hangs up during upload, prefill and decode, and retries at once. Some requests read slowly."""

import asyncio
import itertools
from collections import Counter

from firedamp.chaos.fault import TrafficFault, register_fault
from firedamp.chaos.sender import Proof, Sender, describe_prompts, ended, hold_tokens, until
from firedamp.drive.exchange import Exchange
from firedamp.drive.sources import BACK_OFF_S
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record
from firedamp.spec.plan import Fault
from firedamp.traffic.draws import draws

PROMPT_SHARE = 1 / 8
LOOPS = 4
_STAGES = ("upload", "prefill", "decode")
# Most often in prefill, when two nodes hold pages for the request and a transfer may be under way.
_STEPS = ("upload", "prefill", "decode", "slow", "prefill", "prefill")
_OUTPUT_TOKENS = 1024
_MOST_ROUNDS_OVER_TIME = 3


@register_fault
class CancelAndRetry(TrafficFault):
    name = "cancel-and-retry"

    def describe(self, fault: Fault, manifest: Manifest) -> str:
        return f"{describe_prompts(fault, manifest, PROMPT_SHARE)}, {LOOPS} at a time"

    async def inject(self, sender: Sender) -> Proof:
        seen: Counter[str | None] = Counter()
        attempts = _Attempts(sender, await sender.prefill_s(sender.tokens(PROMPT_SHARE)))

        async def loop(first: int) -> None:
            for done, step in enumerate(itertools.islice(itertools.cycle(_STEPS), first, None)):
                missing = [each for each in _STEPS if not seen[each]]
                if not sender.time_left and (not missing or done >= _MOST_ROUNDS_OVER_TIME):
                    return
                reached = await attempts.once(step if sender.time_left else missing[0])
                seen[reached] += 1

        await asyncio.gather(*map(loop, range(LOOPS)))
        counts = ", ".join(f"{seen[stage]} in {stage}" for stage in _STAGES)
        detail = f"hung up {counts}, and retried; {seen['slow']} read slowly"
        return Proof(all(seen[stage] for stage in _STAGES), detail)


class _Attempts:
    def __init__(self, sender: Sender, prefill_s: float) -> None:
        self._sender = sender
        self._tokens = sender.tokens(PROMPT_SHARE)
        self._prefill_s = prefill_s  # follows the latest first token, since under load a request waits its turn
        self._draws = draws(sender.manifest.seed, "cancel", sender.context.name)

    async def once(self, step: str) -> str | None:
        """Sends one request and its retry, and returns the stage in which the hang-up really came."""
        sender = self._sender
        if step == "slow":
            (first,) = (last,) = await sender.settle([sender.launch(sender.recipe(self._tokens, manner="slow_reader"))])
        else:
            manner = "stalled_upload" if step == "upload" else "plain"
            recipe = sender.recipe(self._tokens, min(_OUTPUT_TOKENS, hold_tokens(sender.manifest)), manner=manner)
            first = await self._hang_up(sender.hold(recipe), step)
            retry = sender.again(recipe, manner="plain", padding=[], output_tokens=sender.driver.recipes.answer_tokens)
            (last,) = await sender.settle([retry])
        self._prefill_s = first.first_token_s or self._prefill_s
        await asyncio.sleep(BACK_OFF_S if last.refusal else 0)
        return step if step == "slow" and first.first_token_s else first.hung_up_in

    async def _hang_up(self, exchange: Exchange, stage: str) -> Record:
        patience_s = self._sender.patience_s(LOOPS * self._tokens)
        await until(lambda: exchange.uploaded or ended(exchange), patience_s)
        within_s = {"upload": 0.02, "prefill": (0.2 + 0.7 * next(self._draws)) * self._prefill_s, "decode": patience_s}
        await until(lambda: exchange.parser.answering or ended(exchange), within_s[stage])
        exchange.hang_up()
        return await asyncio.shield(exchange.done)
