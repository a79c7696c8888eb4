"""Engine hooks: abort-all and cache flush, where the engine offers them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from firedamp.chaos.in_flight_probes import InFlightProbes
from firedamp.chaos.sender import FaultContext, Proof, Sender
from firedamp.drive.driver import Driver
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys
from firedamp.spec.target import Node, Target
from firedamp.wire import engine
from firedamp.wire.client import Client

_REPLY_CHARS = 60


async def offered(target: Target, nodes: Sequence[Node], kind: str, keys: Keys) -> dict[str, engine.Hook]:
    """By URL: on each node that is an engine, or with none listed, on the target itself."""
    found = {}
    for url in [node.url for node in nodes if node.url and node.role != "router"] or [target.url]:
        async with Client.to(target, keys, url) as client:
            if hook := await engine.find_hook(client, kind, keys.of(keys.first_tenant)):
                found[url] = hook
    return found


async def check_offered(target: Target, kind: str, keys: Keys) -> None:
    if not await offered(target, target.nodes, kind, keys):
        paths = " or ".join(hook.path for hook in engine.HOOKS[kind])
        raise InputError(f"the plan has {kind}, and the target offers no {paths}; list its engines' URLs under 'nodes'")


@dataclass
class CallHook:
    """Calls the hook once. A busy engine may decline to flush, so it is asked again for as long as the fault lasts."""

    setting: FaultContext

    async def play(self, driver: Driver) -> Proof:
        key = driver.keys.of(driver.keys.first_tenant)
        hooks = await offered(driver.manifest.target, self.setting.nodes, self.setting.fault.kind, driver.keys)
        await InFlightProbes(self.setting).play(driver)
        sender = Sender(driver, self.setting)

        async def call(url: str) -> tuple[bool, str]:
            async with Client.to(driver.manifest.target, driver.keys, url) as client:
                while not (reply := await engine.call_hook(client, hooks[url], key))[0] and sender.time_left:
                    await asyncio.sleep(0.5)
                return reply

        replies = await asyncio.gather(*map(call, hooks))
        done = sum(did for did, _ in replies)
        said = "; ".join(dict.fromkeys(driver.keys.redact(reply)[:_REPLY_CHARS] for _, reply in replies))
        return Proof(done > 0, f"{done} of {len(hooks)} engines did it, replying {said or 'nothing'}")
