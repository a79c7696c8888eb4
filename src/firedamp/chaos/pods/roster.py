"""Which replicas of each role serve, and how many must before a fault counts as over."""

import asyncio

from firedamp.chaos.pods import replicas
from firedamp.chaos.pods.api import ClusterError
from firedamp.chaos.strike import Sight
from firedamp.spec.pods import Pods
from firedamp.spec.target import Node, Target


class Roster:
    def __init__(self, target: Target, sight: Sight) -> None:
        self._target = target
        self._sight = sight
        self.striking = asyncio.Lock()  # faults that overlap choose one after another, or both might pass the radius
        self._struck: dict[str, set[str]] = {}  # by role, until it has recovered: the UIDs of the pods
        self._wanted: dict[str, int] = {}

    async def _serving(self, nodes: list[Node]) -> list[Node]:
        ready = replicas.ready(nodes)
        serves = await asyncio.gather(*(self._sight.serves(node, "kill") for node in ready))
        return [node for node, does in zip(ready, serves, strict=True) if does]

    async def standing(self, pods: Pods, selector: str | None = None) -> list[Node]:
        """A pod whose process was killed stays Ready for a while, and doesn't count."""
        nodes = await asyncio.to_thread(replicas.of_role, self._target, pods, [selector] if selector else [])
        struck = self._struck.get(pods.role, set())
        return await self._serving([n for n in nodes if struck.isdisjoint(pod.uid for pod in replicas.pods_of([n]))])

    def note_strike(self, pods: Pods, standing: int, victims: list[Node]) -> None:
        earlier = self._wanted[pods.role] if pods.role in self._struck else 0
        self._wanted[pods.role] = max(earlier, standing)
        self._struck.setdefault(pods.role, set()).update(pod.uid for pod in replicas.pods_of(victims))

    async def is_whole(self, pods: Pods) -> bool:
        """As many serve as before the fault. Once they have, an autoscaler may take some away, but none may fail."""
        try:
            nodes = await asyncio.to_thread(replicas.of_role, self._target, pods)
        except ClusterError:
            return False
        wanted = self._wanted.get(pods.role, 0)
        if len(await self._serving(nodes)) < (wanted if pods.role in self._struck else min(wanted, len(nodes))):
            return False
        self._struck.pop(pods.role, None)
        return True
