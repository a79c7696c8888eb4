"""Asks for tool calls on each API, streamed and not, so that `broken_tool_call` has both sides to contrast.

The requests are alike in all else. One round is sent, and more while the answers differ between two sides.
"""

import math
from dataclasses import dataclass

from firedamp.drive.driver import Driver
from firedamp.drive.sources import Batch
from firedamp.experiments.experiment import Experiment, Stage, is_decided, may_add_requests, register_experiment
from firedamp.experiments.work import Work
from firedamp.judge.checks.broken_tool_call import BrokenToolCall
from firedamp.judge.columns import Columns
from firedamp.judge.outcomes import judge, with_floor
from firedamp.record.manifest import CallTask, Manifest
from firedamp.record.rows import Record, to_table
from firedamp.traffic.mix import wants_tools
from firedamp.traffic.tool_calls import CALL_TOKENS

ROUND_REQUESTS, MOST_ROUNDS = 24, 12
_AT_ONCE = 4
_USUAL_PROMPT_TOKENS = 1024


@dataclass
class CallRound:
    index: int

    async def play(self, driver: Driver) -> list[Record]:
        manifest, recipes = driver.manifest, []
        tenants = manifest.lasting_tenants
        sides = [
            (api, stream) for api in manifest.endpoints if manifest.tools_on(api).calls for stream in (True, False)
        ]
        for at in range(math.ceil(ROUND_REQUESTS / len(sides))):
            tenant = tenants[(self.index + at) % len(tenants)]
            for endpoint, stream in sides:
                task: CallTask = "calls" if manifest.tools_on(endpoint).calls > 1 else "call"
                fields = {"stream": stream, "sent_by": ToolCalls.name}
                recipes.append(driver.recipes.with_calls(driver.serial, tenant, "audit", task, endpoint, **fields))
        return await Batch(recipes, _AT_ONCE).play(driver)


@register_experiment
class ToolCalls(Experiment):
    name = "tool-calls"
    order = 55

    @classmethod
    def work(cls, manifest: Manifest) -> dict[Stage, Work]:
        return {"after_load": Work.of(ROUND_REQUESTS, _USUAL_PROMPT_TOKENS, 2 * CALL_TOKENS, _AT_ONCE)}

    @classmethod
    def applies_to(cls, manifest: Manifest) -> bool:
        makes_calls = any(use.calls for use in manifest.tool_use.values())
        return may_add_requests(manifest) and makes_calls and (wants_tools(manifest) or not manifest.plays_episodes)

    async def after_load(self) -> None:
        pool, records = self.context.worker_pool, []
        for index in range(MOST_ROUNDS):
            if is_decided(pool.manifest, await pool.collector.progress(up_to_date=True)):
                return
            self.context.show("tool calls")
            records += await pool.play(CallRound(index))
            await pool.drain()
            manifest, check = pool.manifest, BrokenToolCall()
            check.update(Columns(judge(with_floor(to_table(records), manifest), manifest).rows, manifest))
            if any(record.ending == "deadline" for record in records) or not check.is_unsettled(manifest):
                return
