"""Chooses a Ray node for each driver. Ray's own spreading ignores actors that reserve no CPU.

Ray lists a node that has crashed or been cut off as alive for up to a minute. So a node is used only if it takes a
connection now, and no driver has lately fallen silent on it. The run's own node is the last resort.
"""

import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, NodeDiedError, RayError, TaskUnschedulableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from firedamp.cluster import versions
from firedamp.cluster.sizing import drivers_for
from firedamp.spec.errors import InputError

SHUNNED_FOR_S = 120.0
_FIRST_CHECK_WITHIN_S = 120.0  # a job's packages may have to be installed first
_LATER_CHECK_WITHIN_S = 20.0  # a share of the load is waiting
_CONNECT_WITHIN_S = 2.0
_LEAST_RESOURCE = 0.0001


class _NoAnswer(Exception):
    pass


class Node(NamedTuple):
    id: str
    address: str
    port: int
    hostname: str
    cpus: float

    def __str__(self) -> str:
        return f"Ray node {self.address} ({self.hostname})"

    @property
    def placing(self) -> dict[str, Any]:
        """Ray's options for work on this node, which reserve next to nothing.

        An actor that asks for nothing at all is routed through a node picked at random, which may be a silent one.
        """
        return {
            "num_cpus": 0,
            "resources": {f"node:{self.address}": _LEAST_RESOURCE},
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False),
        }

    def listens(self) -> bool:
        try:
            socket.create_connection((self.address, self.port), timeout=_CONNECT_WITHIN_S).close()
        except OSError:
            return False
        return True


def _living() -> list[Node]:
    nodes = (
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["NodeManagerPort"],
            node["NodeManagerHostname"],
            node["Resources"].get("CPU", 0),
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    )
    return sorted(nodes, key=lambda node: node.address)


class Nodes:
    """Its methods block, apart from `shun`."""

    def __init__(self, say: Callable[[str], None] = lambda _: None, *, only_here: bool = False) -> None:
        here = ray.get_runtime_context().get_node_id()
        self.here = next(node for node in _living() if node.id == here)
        self._say, self._only_here = say, only_here
        self._fit = {self.here.id: True}  # of those that have been checked
        self._shunned_until: dict[str, float] = {}

    def check(self) -> None:
        """Raises unless the run's own node, and each other that answers, has the run's software."""
        others = [node for node in self._candidates() if node != self.here]
        with ThreadPoolExecutor(64) as threads:
            listening = [node for node, up in zip(others, threads.map(Node.listens, others), strict=True) if up]
        asked = {node: versions.ask(**node.placing) for node in [self.here, *listening]}
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=_FIRST_CHECK_WITHIN_S)
        for node in [self.here, *others]:
            try:
                if node not in asked:
                    raise _NoAnswer
                if flaw := _flaw(asked[node], 0):
                    raise InputError(f"{node} {flaw}; install the same on every node")
                self._fit[node.id] = True
            except _NoAnswer:
                if node == self.here:
                    raise InputError(f"{node}, which is this run's own, starts no worker") from None
                self.shun(node)
                self._say(f"Warning: {node} does not answer, and gets no driver.")
        if self._only_here and any(node.cpus and node != self.here for node in _living()):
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

    def shun(self, node: Node) -> None:
        self._shunned_until[node.id] = time.monotonic() + SHUNNED_FOR_S

    def _candidates(self) -> list[Node]:
        return [node for node in ([self.here] if self._only_here else _living()) if node.cpus]

    def _usable(self) -> list[Node]:
        now = time.monotonic()
        fit = (node for node in self._candidates() if self._fit.get(node.id, True))
        return [node for node in fit if self._shunned_until.get(node.id, now) <= now]

    def _is_ready(self, node: Node) -> bool:
        try:
            if not node.listens():
                raise _NoAnswer
            if node.id not in self._fit:
                flaw = _flaw(versions.ask(**node.placing), _LATER_CHECK_WITHIN_S)
                self._fit[node.id] = not flaw
                if flaw:
                    self._say(f"Warning: {node} {flaw}, so it gets no driver.")
        except _NoAnswer:
            self.shun(node)
            return False
        return self._fit[node.id]


def _flaw(answer: Any, within_s: float) -> str | None:
    try:
        return versions.mismatch(ray.get(answer, timeout=within_s))
    except (GetTimeoutError, NodeDiedError, TaskUnschedulableError) as error:
        raise _NoAnswer from error
    except RayError as error:
        return f"could not run a task ({type(error).__name__}: {str(error).strip().splitlines()[-1][:200]})"
