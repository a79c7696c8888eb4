"""The base of the faults that call an engine's own administrative route."""

import asyncio
from collections.abc import Sequence
from typing import ClassVar

import uvloop

from firedamp.chaos import in_flight_probes
from firedamp.chaos.fault import TrafficFault
from firedamp.chaos.sender import Proof, Sender, describe_prompts
from firedamp.record.manifest import Manifest
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys
from firedamp.spec.plan import Fault
from firedamp.spec.target import Node, Target
from firedamp.wire import engine
from firedamp.wire.client import Client

_REPLY_CHARS = 60


class EngineHookFault(TrafficFault):
    """Calls a hook once on each engine. A busy one may decline, so it is asked again for as long as the fault lasts."""

    hooks: ClassVar[tuple[engine.Hook, ...]]  # the first that an engine offers is used

    def describe(self, fault: Fault, manifest: Manifest) -> str:
        return f"on each engine, under {describe_prompts(fault, manifest, in_flight_probes.PROMPT_SHARE)}"

    def check(self, fault: Fault, manifest: Manifest, keys: Keys) -> None:
        if not uvloop.run(self._offered(manifest.target, manifest.target.nodes, keys)):
            paths = " or ".join(hook.path for hook in self.hooks)
            raise InputError(
                f"the plan has {self.name}, and the target offers no {paths}; list its engines' URLs under 'nodes'"
            )

    async def _offered(self, target: Target, nodes: Sequence[Node], keys: Keys) -> dict[str, engine.Hook]:
        """Finds the hook of each engine by URL, or with none listed, that of the target itself."""
        found = {}
        for url in [node.url for node in nodes if node.url and node.role != "router"] or [target.url]:
            async with Client.to(target, keys, url) as client:
                if hook := await engine.find_hook(client, self.hooks, keys.of(keys.first_tenant)):
                    found[url] = hook
        return found

    async def inject(self, sender: Sender) -> Proof:
        driver, context = sender.driver, sender.context
        key = driver.keys.of(driver.keys.first_tenant)
        hooks = await self._offered(driver.manifest.target, context.nodes, driver.keys)
        await in_flight_probes.InFlightProbes(context).play(driver)
        sender = Sender(driver, context)  # the fault's time counts from now

        async def call(url: str) -> tuple[bool, str]:
            async with Client.to(driver.manifest.target, driver.keys, url) as client:
                while not (reply := await engine.call_hook(client, hooks[url], key))[0] and sender.time_left:
                    await asyncio.sleep(0.5)
                return reply

        replies = await asyncio.gather(*map(call, hooks))
        done = sum(did for did, _ in replies)
        said = "; ".join(dict.fromkeys(driver.keys.redact(reply)[:_REPLY_CHARS] for _, reply in replies))
        return Proof(done > 0, f"{done} of {len(hooks)} engines did it, replying {said or 'nothing'}")
