"""Puts work in flight for a fault to interrupt, which the workload alone may not have at that moment."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from firedamp.chaos.sender import FaultContext, Sender, ended, hold_tokens, until
from firedamp.drive.driver import Driver
from firedamp.drive.exchange import Exchange
from firedamp.drive.protocols import Stopped

PER_NODE = 2
MOST = 16
PROMPT_SHARE = 1 / 4
PREFILL_SHARE = 0.3  # of the way through, when the fault is injected
_OUTPUT_TOKENS = 4096
_OUTLAST_S = 3.0  # for which long prompts are renewed, and by which long answers outlast the fault


@dataclass
class InFlightProbes:
    """Sends long prompts until they are part-way through prefill and, unless only prefill is hit, others decode."""

    context: FaultContext

    async def play(self, driver: Driver) -> bool:
        if self.context.has_traffic:
            return True
        sender, role = Sender(driver, self.context), self.context.fault.role
        count = min(MOST, PER_NODE * max(1, sum(node.role == role for node in driver.manifest.target.nodes)))
        tokens = sender.tokens(PROMPT_SHARE)
        # Pages that hold marks are what makes a stale read visible.
        await sender.settle([sender.launch(sender.recipe(tokens)) for _ in range(count)])
        prefill_s = await sender.prefill_s(tokens)
        if role != "prefill":
            output_tokens = min(_OUTPUT_TOKENS, hold_tokens(driver.manifest))
            decoding = [sender.launch(sender.recipe(1, output_tokens)) for _ in range(count)]
            await until(lambda: all(f.parser.answering or ended(f) for f in decoding), sender.patience_s(1))
            for exchange in decoding:
                asyncio.get_running_loop().call_later(self.context.hold_s + _OUTLAST_S, exchange.hang_up)
        long = [sender.launch(sender.recipe(tokens)) for _ in range(count)]
        for exchange in long:
            _keep_going(sender, exchange, time.monotonic() + _OUTLAST_S)
        await until(lambda: all(exchange.uploaded or ended(exchange) for exchange in long), sender.patience_s(tokens))
        await asyncio.sleep(min(PREFILL_SHARE * prefill_s, 1.0 if role != "prefill" else prefill_s))
        return True


def _keep_going(sender: Sender, exchange: Exchange, until_at: float) -> None:
    """Sends the next prompt as soon as an answer begins, since a quick prefill may be over before the fault."""

    def look() -> None:
        if time.monotonic() >= until_at or exchange.record.refusal:
            return
        if exchange.parser.answering:
            with contextlib.suppress(Stopped):
                _keep_going(sender, sender.launch(sender.recipe(exchange.record.prompt_tokens)), until_at)
        else:
            asyncio.get_running_loop().call_later(0.02, look)

    look()
