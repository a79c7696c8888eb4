"""The router's view of the nodes behind it: which are up, and which should get the next request."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager

import aiohttp

from firedamp.lab.protocol import Refusal
from firedamp.lab.scope import Scope
from firedamp.lab.settings import PAGE_TOKENS, Node, Role

PROBE_EVERY_S = 0.25
# Long enough that a node on a crowded machine isn't taken for a frozen one.
FROZEN_AFTER_S = 8.0
_REMEMBERED_OPENINGS = 65_536
# A node keeps the prompts that it has cached until it has this many more requests than another.
_TOLERATED_IMBALANCE = 16
# An opening is popular while a node is working on this many prompts that have it.
_POPULAR_FROM_PROMPTS = 2


class Worker:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.up = False
        self.picked_s = 0.0
        self.calls: set[Scope] = set()
        self.load_bytes = 0
        self.openings: Counter[int] = Counter()

    def charge(self, opening: int, size_bytes: int, task: asyncio.Task[None]) -> None:
        """Count a task as load before it has started, or requests that arrive together would all pick this node."""

        def credit(_: object) -> None:
            self.load_bytes -= size_bytes
            self.openings -= Counter([opening])

        self.load_bytes += size_bytes
        self.openings[opening] += 1
        task.add_done_callback(credit)

    @asynccontextmanager
    async def call(self, size_bytes: int = 0) -> AsyncIterator[None]:
        """Guard an exchange with the node. If that dies or freezes meanwhile, the block raises a 502."""
        scope = Scope()
        self.calls.add(scope)
        self.load_bytes += size_bytes
        try:
            async with scope.guard():
                yield
        except aiohttp.ClientError:
            raise self._unreachable() from None
        finally:
            self.calls.remove(scope)
            self.load_bytes -= size_bytes

    async def watch(self, session: aiohttp.ClientSession) -> None:
        while True:
            try:
                async with asyncio.timeout(FROZEN_AFTER_S), session.get(f"{self.node.url}/health") as response:
                    self.up = response.ok
            except aiohttp.ClientError:
                self.up = False
            except TimeoutError:
                self.up = False
                self.abandon()
            await asyncio.sleep(PROBE_EVERY_S if self.up else PROBE_EVERY_S / 5)

    def abandon(self) -> None:
        """End every exchange with the node."""
        for scope in self.calls:
            scope.interrupt(self._unreachable())

    def _unreachable(self) -> Refusal:
        return Refusal(502, f"The connection to {self.node.name} failed.", self.node.role)


class Fleet:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.workers = [Worker(node) for node in nodes if node.role != "router"]
        self._homes: OrderedDict[int, Worker] = OrderedDict()

    def available(self, role: Role, excluded: Collection[Worker] = ()) -> list[Worker]:
        return [worker for worker in self.workers if worker.node.role == role and worker.up and worker not in excluded]

    def pair(self, opening: int, excluded: Collection[Worker]) -> tuple[Worker, Worker] | None:
        """A prefill and a decode node for a prompt. Prompts that open alike go where their prefix may be cached."""
        prefills, decodes = self.available("prefill", excluded), self.available("decode", excluded)
        if not (prefills and decodes):
            return None
        prefill, decode = min(prefills, key=_load), min(decodes, key=_load)
        home = self._homes.pop(opening, prefill)
        if home in prefills and not _spills(opening, home, prefill):
            prefill = home
        self._homes[opening] = prefill
        if len(self._homes) > _REMEMBERED_OPENINGS:
            self._homes.popitem(last=False)
        prefill.picked_s = decode.picked_s = time.monotonic()
        return prefill, decode


def _spills(opening: int, home: Worker, idlest: Worker) -> bool:
    """Whether a prompt should give up its cached prefix for a node with less to do.

    A request holds decode's pages while it waits for prefill, so a pile at one node starves the others. Only a popular
    opening makes such a pile, and only that is moved early. The router counts no tokens, so a byte stands for one.
    """
    if len(home.calls) > len(idlest.calls) + _TOLERATED_IMBALANCE:
        return True
    popular = home.openings[opening] >= _POPULAR_FROM_PROMPTS
    return popular and home.load_bytes - idlest.load_bytes > home.node.pool_pages * PAGE_TOKENS


def _load(worker: Worker) -> tuple[int, float]:
    return worker.load_bytes, worker.picked_s
