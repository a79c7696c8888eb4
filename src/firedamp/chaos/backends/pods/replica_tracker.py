"""Finds which replicas of a role serve, and how many must before a fault counts as over."""

import asyncio
import contextlib
import math

from firedamp.chaos.backends.pods import processes, replicas, scaling
from firedamp.chaos.backends.pods.api import ClusterError
from firedamp.chaos.backends.pods.processes import KilledProcess
from firedamp.chaos.health import NodeHealth
from firedamp.spec.pods import ClusterNamespace, Pods, Workload
from firedamp.spec.target import Node, Target

_ASK_AGAIN_S = 0.5


class ReplicaTracker:
    """Tracks the replicas of one role through all the faults of a run."""

    def __init__(self, target: Target, place: ClusterNamespace, pods: Pods, health: NodeHealth) -> None:
        self._target, self.place, self.pods = target, place, pods
        self._health = health
        self.choosing = asyncio.Lock()  # faults that overlap choose one after another, or both might pass the radius
        self.killed: list[KilledProcess] = []
        self._wanted = 0
        self._recovering = False
        self._workloads: set[Workload] = set()

    async def _find(self, selector: str | None = None) -> list[Node]:
        return await asyncio.to_thread(replicas.of_role, self._target, self.pods, [selector] if selector else [])

    async def _healthy(self, nodes: list[Node]) -> list[Node]:
        uids = {pod.uid for pod in replicas.pods_of(nodes)}
        for killed in list(self.killed):
            if killed.pod.uid not in uids or await asyncio.to_thread(processes.runs_again, self.place, killed):
                self.killed = [other for other in self.killed if other is not killed]
        crashed = {killed.pod.uid for killed in self.killed}
        ready = [node for node in replicas.ready(nodes) if crashed.isdisjoint(p.uid for p in replicas.pods_of([node]))]
        serves = await asyncio.gather(*map(self._health.serves, ready))
        return [node for node, does in zip(ready, serves, strict=True) if does]

    async def serving(self, selector: str | None = None) -> list[Node]:
        return await self._healthy(await self._find(selector))

    async def expect_back(self, serving: list[Node]) -> None:
        self._wanted, self._recovering = max(self._wanted * self._recovering, len(serving)), True
        with contextlib.suppress(ClusterError):
            self._workloads |= await asyncio.to_thread(self._workloads_behind, serving)

    def _workloads_behind(self, nodes: list[Node]) -> set[Workload]:
        one_of_each = {node.replica.controller: node for node in nodes if node.replica and node.replica.controller}
        return {scaling.workload_behind(self.place, self.pods, node) for node in one_of_each.values()}

    def _asked_for(self) -> float:
        """Returns how many replicas the workloads want. A rollout's end or an autoscaler may have lowered that."""
        try:
            sizes = [scaling.size(self.place, workload).spec.replicas for workload in self._workloads]
        except ClusterError:
            return math.inf
        return sum(sizes) if sizes else math.inf

    async def has_recovered(self) -> bool:
        """Whether as many serve as before the fault. Once they have, some may be taken away, but none may fail."""
        with contextlib.suppress(ClusterError):
            nodes = await self._find()
            serving = len(await self._healthy(nodes))
            wanted = self._wanted if self._recovering else min(self._wanted, len(nodes))
            if serving >= wanted or serving >= await asyncio.to_thread(self._asked_for):
                self._recovering = False
                return True
        await asyncio.sleep(_ASK_AGAIN_S)
        return False
