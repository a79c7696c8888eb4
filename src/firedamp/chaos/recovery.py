"""Finds out when the target has its capacity back.

Health checks stay green on a wedged engine, so real requests decide. A round is several short prompts at once, enough
to reach each node, and all must be answered. A second round must follow it, with a prompt as long as any that has
worked, since leaked pages and a node that has just returned fail only on those.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import NamedTuple

from firedamp.chaos.sender import Sender, Setting
from firedamp.drive.driver import Driver
from firedamp.record.rows import Record

_MOST_AT_ONCE = 32
_RETRY_S = 0.25


class Recovery(NamedTuple):
    after_s: float | None  # when the first of the two good rounds was sent; None if there were none
    requests: list[str]  # those that failed last
    detail: str


def _served(record: Record) -> bool:
    # Replicas may have different pools, and refusing what doesn't fit is service too.
    return record.refusal == "length" or bool(record.finish_reason and record.first_token_s and not record.refusal)


@dataclass
class Recover:
    setting: Setting
    within_s: float
    long_tokens: int

    async def play(self, driver: Driver) -> Recovery:
        began_at = time.monotonic()
        engines = sum(node.role != "router" for node in driver.manifest.target.nodes)
        short = [1] * min(_MOST_AT_ONCE, 2 * max(1, engines))
        with Sender(driver, self.setting) as sender:
            while True:
                tried_s = time.monotonic() - began_at
                failed = await self._round(sender, short) or await self._round(sender, [self.long_tokens, *short[1:]])
                if not failed:
                    return Recovery(tried_s, [], "")
                if time.monotonic() - began_at >= self.within_s:
                    refusal = failed[0].refusal
                    fate = f"was refused ({refusal})" if refusal else "got no whole answer"
                    detail = f"a probe of {failed[0].prompt_tokens:,} tokens still {fate}"
                    return Recovery(None, [record.request_id for record in failed], detail)
                await asyncio.sleep(_RETRY_S)

    async def _round(self, sender: Sender, lengths: list[int]) -> list[Record]:
        """Returns those that failed. A busy target may shed some load even when calm, so those get two more tries."""
        for tries_left in (2, 1, 0):
            flights = [sender.hold(sender.recipe(tokens, role="probe")) for tokens in lengths]
            failed = [record for record in await sender.settle(flights) if not _served(record)]
            for flight in flights:
                flight.hang_up()
            if not (failed and tries_left and all(record.refusal in ("overload", "rate_limit") for record in failed)):
                break
            lengths = [record.prompt_tokens for record in failed]
            await asyncio.sleep(_RETRY_S)
        return failed
