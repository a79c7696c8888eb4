"""Chooses a Ray node for each driver. Ray's own spreading ignores actors that reserve no CPU.

Ray lists a node that has crashed or been cut off as alive for up to a minute. So a node is used only if it takes a
connection now, and no driver has lately fallen silent on it. The run's own node is the last resort.
"""

import itertools
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, NodeDiedError, RayError, TaskUnschedulableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from firedamp.cluster import versions
from firedamp.cluster.sizing import drivers_for
from firedamp.spec.errors import InputError

AVOIDED_FOR_S = 120.0
_FIRST_CHECK_WITHIN_S = 120.0  # a job's packages may have to be installed first
_LATER_CHECK_WITHIN_S = 20.0  # a share of the load is waiting
_CONNECT_WITHIN_S = 2.0
_LEAST_RESOURCE = 0.0001


class Node(NamedTuple):
    id: str
    address: str
    port: int
    hostname: str
    cpus: float

    def __str__(self) -> str:
        return f"Ray node {self.address} ({self.hostname})"

    @property
    def scheduling(self) -> dict[str, Any]:
        """Ray's options for work on this node, which reserve next to nothing.

        An actor that asks for nothing at all is routed through a node picked at random, which may be a silent one.
        """
        return {
            "num_cpus": 0,
            "resources": {f"node:{self.address}": _LEAST_RESOURCE},
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False),
        }


class RayCluster:
    """What Ray and the network say of the cluster's nodes."""

    def own_node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def living(self) -> list[Node]:
        where = itemgetter("NodeID", "NodeManagerAddress", "NodeManagerPort", "NodeManagerHostname")
        listed = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        nodes = (Node._make((*where(node), node["Resources"].get("CPU", 0))) for node in listed)
        return sorted(nodes, key=lambda node: node.address)

    def listens(self, node: Node) -> bool:
        try:
            socket.create_connection((node.address, node.port), timeout=_CONNECT_WITHIN_S).close()
        except OSError:
            return False
        return True

    def versions_on(self, nodes: list[Node], within_s: float) -> dict[Node, dict[str, str]]:
        """Asks the nodes for their software. One that gives no answer in time is left out."""
        asked = {node: versions.ask(**node.scheduling) for node in nodes}
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=within_s)
        found = {}
        for node, answer in asked.items():
            try:
                found[node] = ray.get(answer, timeout=0)
            except (GetTimeoutError, NodeDiedError, TaskUnschedulableError):
                continue
            except RayError as error:
                found[node] = {"task": f"{type(error).__name__}: {str(error).strip().splitlines()[-1][:200]}"}
        return found


class Nodes:
    """Checks the cluster's nodes, and chooses among them. Its methods block, apart from `avoid`."""

    def __init__(
        self,
        say: Callable[[str], None] = lambda _: None,
        *,
        only_here: bool = False,
        cluster: RayCluster | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._cluster, self._clock = cluster or RayCluster(), clock
        self.here = next(node for node in self._cluster.living() if node.id == self._cluster.own_node_id())
        self._say, self._only_here = say, only_here
        self._compatible = {self.here.id: True}  # of those that have been checked
        self._avoided_until: dict[str, float] = {}

    def check(self) -> None:
        """Raises unless the run's own node, and each other that answers, has the run's software."""
        others = [node for node in self._candidates() if node != self.here]
        with ThreadPoolExecutor(64) as threads:
            listening = itertools.compress(others, threads.map(self._cluster.listens, others))
        found = self._cluster.versions_on([self.here, *listening], _FIRST_CHECK_WITHIN_S)
        if self.here not in found:
            raise InputError(f"{self.here}, which is this run's own, starts no worker")
        for node in [self.here, *others]:
            if node not in found:
                self.avoid(node)
                self._say(f"Warning: {node} does not answer, and gets no driver.")
            elif mismatch := versions.mismatch(found[node]):
                raise InputError(f"{node} {mismatch}; install the same on every node")
            else:
                self._compatible[node.id] = True
        if self._only_here and any(node.cpus and node != self.here for node in self._cluster.living()):
            self._say("Warning: the target is on this machine's loopback, so all drivers stay on this node.")

    def default_workers(self) -> int:
        return sum(drivers_for(node.cpus) for node in self._usable()) or 1

    def choose(self, drivers: Counter[Node]) -> Node:
        """The node with the fewest of these drivers for its size. The run's own has the collector, so it loses ties."""
        for node in sorted(
            self._usable(), key=lambda node: (drivers[node] / drivers_for(node.cpus), node == self.here)
        ):
            if node == self.here or self._is_ready(node):
                return node
        return self.here

    def avoid(self, node: Node) -> None:
        self._avoided_until[node.id] = self._clock() + AVOIDED_FOR_S

    def _candidates(self) -> list[Node]:
        return [node for node in ([self.here] if self._only_here else self._cluster.living()) if node.cpus]

    def _usable(self) -> list[Node]:
        now = self._clock()
        compatible = (node for node in self._candidates() if self._compatible.get(node.id, True))
        return [node for node in compatible if self._avoided_until.get(node.id, now) <= now]

    def _is_ready(self, node: Node) -> bool:
        if not self._cluster.listens(node):
            self.avoid(node)
            return False
        if node.id not in self._compatible:
            if not (found := self._cluster.versions_on([node], _LATER_CHECK_WITHIN_S)):
                self.avoid(node)
                return False
            if mismatch := versions.mismatch(found[node]):
                self._say(f"Warning: {node} {mismatch}, so it gets no driver.")
            self._compatible[node.id] = not mismatch
        return self._compatible[node.id]
