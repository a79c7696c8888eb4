"""Which replicas of each role serve, and how many must before a fault counts as over."""

import asyncio
import contextlib
import math

from firedamp.chaos.backends.pods import processes, replicas, scaling
from firedamp.chaos.backends.pods.api import ClusterError
from firedamp.chaos.backends.pods.processes import KilledProcess
from firedamp.chaos.health import NodeHealth
from firedamp.spec.pods import Place, Pods, Workload
from firedamp.spec.target import Node, Target

_ASK_AGAIN_S = 0.5


class ReplicaPicker:
    """Of one role."""

    def __init__(self, target: Target, place: Place, pods: Pods, health: NodeHealth) -> None:
        self._target, self.place, self.pods = target, place, pods
        self._health = health
        self.striking = asyncio.Lock()  # faults that overlap choose one after another, or both might pass the radius
        self.wounds: list[KilledProcess] = []
        self._wanted = 0
        self._recovering = False
        self._workloads: set[Workload] = set()

    async def _find(self, selector: str | None = None) -> list[Node]:
        return await asyncio.to_thread(replicas.of_role, self._target, self.pods, [selector] if selector else [])

    async def _serving(self, nodes: list[Node]) -> list[Node]:
        uids = {pod.uid for pod in replicas.pods_of(nodes)}
        for wound in list(self.wounds):
            if wound.pod.uid not in uids or await asyncio.to_thread(processes.has_healed, self.place, wound):
                self.wounds = [other for other in self.wounds if other is not wound]
        wounded = {wound.pod.uid for wound in self.wounds}
        ready = [node for node in replicas.ready(nodes) if wounded.isdisjoint(p.uid for p in replicas.pods_of([node]))]
        serves = await asyncio.gather(*(self._health.serves(node, "kill") for node in ready))
        return [node for node, does in zip(ready, serves, strict=True) if does]

    async def standing(self, selector: str | None = None) -> list[Node]:
        return await self._serving(await self._find(selector))

    async def note_strike(self, standing: list[Node]) -> None:
        self._wanted, self._recovering = max(self._wanted * self._recovering, len(standing)), True
        with contextlib.suppress(ClusterError):
            self._workloads |= await asyncio.to_thread(self._workloads_behind, standing)

    def _workloads_behind(self, nodes: list[Node]) -> set[Workload]:
        one_of_each = {node.replica.controller: node for node in nodes if node.replica and node.replica.controller}
        return {scaling.workload_behind(self.place, self.pods, node) for node in one_of_each.values()}

    def _asked_for(self) -> float:
        """Fewer than served before, if a rollout has since ended or an autoscaler has acted."""
        try:
            sizes = [scaling.size(self.place, workload).spec.replicas for workload in self._workloads]
        except ClusterError:
            return math.inf
        return sum(sizes) if sizes else math.inf

    async def is_whole(self) -> bool:
        """As many serve as before the fault. Once they have, some may be taken away, but none may fail."""
        with contextlib.suppress(ClusterError):
            nodes = await self._find()
            serving = len(await self._serving(nodes))
            wanted = self._wanted if self._recovering else min(self._wanted, len(nodes))
            if serving >= wanted or serving >= await asyncio.to_thread(self._asked_for):
                self._recovering = False
                return True
        await asyncio.sleep(_ASK_AGAIN_S)
        return False
