"""Cancel and retry: hangs up during upload, prefill and decode, and retries at once. Some requests read slowly."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from firedamp.chaos.sender import Proof, Sender, Setting, ended, hold_tokens, until
from firedamp.drive.driver import Driver
from firedamp.drive.sources import BACK_OFF_S
from firedamp.traffic.draws import draws

PROMPT_SHARE = 1 / 8
LOOPS = 4
_STAGES = ("upload", "prefill", "decode")
_MOST_ROUNDS_OVER_TIME = 3


@dataclass
class CancelAndRetry:
    setting: Setting

    async def play(self, driver: Driver) -> Proof:
        seen: Counter[str | None] = Counter()
        with Sender(driver, self.setting) as sender:
            tokens = sender.tokens(PROMPT_SHARE)
            prefill_s = await sender.prefill_s(tokens)
            source = draws(driver.manifest.seed, "cancel", self.setting.name)

            async def loop(first: int) -> None:
                steps = itertools.islice(itertools.cycle([*_STAGES, "slow"]), first, None)
                for done, step in enumerate(steps):
                    missing = [stage for stage in (*_STAGES, "slow") if not seen[stage]]
                    if not sender.time_left and (not missing or done >= _MOST_ROUNDS_OVER_TIME):
                        return
                    seen[await _once(sender, step if sender.time_left else missing[0], tokens, prefill_s, source)] += 1

            await asyncio.gather(*map(loop, range(LOOPS)))
        counts = ", ".join(f"{seen[stage]} in {stage}" for stage in _STAGES)
        return Proof(
            all(seen[stage] for stage in _STAGES), f"hung up {counts}, and retried; {seen['slow']} read slowly"
        )


async def _once(sender: Sender, step: str, tokens: int, prefill_s: float, source: Iterator[float]) -> str | None:
    """Returns the stage in which the hang-up really came."""
    if step == "slow":
        (record,) = await sender.settle([sender.launch(sender.recipe(tokens, manner="slow_reader"))])
        await asyncio.sleep(BACK_OFF_S if record.refusal else 0)
        return step if record.first_token_s else None
    manner = "stalled_upload" if step == "upload" else "plain"
    recipe = sender.recipe(tokens, hold_tokens(sender.manifest), manner=manner)
    flight, patience_s = sender.hold(recipe), sender.patience_s(LOOPS * tokens)
    await until(lambda: flight.uploaded or ended(flight), patience_s)
    if step == "decode":
        await until(lambda: flight.parser.answering or ended(flight), patience_s)
    else:
        await asyncio.sleep(0.02 if step == "upload" else (0.2 + 0.7 * next(source)) * prefill_s)
    flight.hang_up()
    await asyncio.shield(flight.done)
    retry = sender.again(recipe, manner="plain", padding=[], output_tokens=sender.driver.recipes.answer_tokens)
    (record,) = await sender.settle([retry])
    await asyncio.sleep(BACK_OFF_S if record.refusal else 0)
    return flight.record.hung_up_in
