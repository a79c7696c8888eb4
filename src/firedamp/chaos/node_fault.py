"""One node fault, from its witnesses to its undo, with the proof that it took effect."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from firedamp.chaos import nodes
from firedamp.chaos.health import NodeHealth
from firedamp.chaos.notifier import Notifier
from firedamp.chaos.schedule import ScheduledFault
from firedamp.chaos.sender import Proof
from firedamp.record.journal import Event, Undo
from firedamp.record.manifest import Manifest
from firedamp.spec.target import Node

S = TypeVar("S")
T = TypeVar("T")

_DONE = {"kill": "killed", "drain": "drained", "pause": "froze"}
_SILENT_FOR_S = 0.5


class Note(Protocol):
    def __call__(self, fault: str, event: Event, **fields: object) -> None: ...


class NodeFault:
    def __init__(
        self, scheduled: ScheduledFault, health: NodeHealth, note: Note, watcher: Notifier, manifest: Manifest
    ) -> None:
        self._cue = scheduled
        self._health = health
        self._note = note
        self._watcher = watcher
        self._manifest = manifest
        self._undos: list[Undo] = []  # none until the fault is journalled, since it may be called off before

    @property
    def names(self) -> list[str]:
        """What must come back."""
        return [node.name for node in self._cue.nodes]

    async def is_back(self, name: str) -> bool:
        return await self._health.serves(self._cue.nodes[self.names.index(name)], self._cue.fault.kind)

    async def obstacle(self) -> str | None:
        """The blast radius counts the nodes that are up now, not those that the target's file lists."""
        scheduled = self._cue
        peers = [node for node in self._manifest.target.nodes if node.role == scheduled.fault.role]
        ups = await asyncio.gather(*(self._health.serves(node, scheduled.fault.kind) for node in peers))
        up = [node for node, is_up in zip(peers, ups, strict=True) if is_up]
        if down := [node.name for node in scheduled.nodes if node not in up]:
            return f"{', '.join(down)} was down already"
        return self._beyond_radius(len(up), len(scheduled.nodes))

    def _beyond_radius(self, up: int, taken: int) -> str | None:
        assert self._manifest.plan
        if up - taken >= self._manifest.plan.blast_radius.leave_standing:
            return None
        return f"only {up} {self._cue.fault.role} node(s) were up, so it would have gone beyond the blast radius"

    async def inject(self, in_flight: int, calm_period: int) -> Proof:
        scheduled = self._cue
        work = await asyncio.gather(*map(self._health.work_on, scheduled.nodes))
        undos = [nodes.undo_for(node, scheduled.fault.kind) for node in scheduled.nodes]
        self._note(scheduled.name, "injecting", undo=undos, calm_period=calm_period)
        self._undos = undos

        def amend(undo: Undo) -> None:
            self._note(scheduled.name, "injecting", undo=[undo], calm_period=calm_period)

        failures = await self._to_the_end(lambda undo: nodes.inject(undo, amend), self._undos)
        problems = [f"{node.name}: {why}" for node, why in zip(scheduled.nodes, failures, strict=True) if why]
        if problems := problems or [
            f"{node.name}: its URL still answers" for node in scheduled.nodes if await self._answers(node)
        ]:
            return Proof(False, "; ".join(problems))
        return self._proof(", ".join(self.names), in_flight, work)

    def _proof(self, names: str, in_flight: int, work: list[int | None]) -> Proof:
        kind = self._cue.fault.kind
        detail = f"{_DONE[kind]} {names} with {in_flight} requests in flight"
        if all(work):
            return Proof(True, f"{detail}, {sum(filter(None, work))} of them there")
        unseen = [f"work in flight on {names} itself (no metric showed any)"] if kind == "kill" else []
        return Proof(in_flight > 0 or kind != "kill", detail, tuple(unseen))

    async def _answers(self, node: Node) -> bool:
        """Tells a pid file or a command that reaches something other than the node."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SILENT_FOR_S):
                return bool(node.url) and await self._health.healthy(node)
        return False

    async def lapse(self) -> str | None:
        """Why a fault that took effect did not last, if it is known not to have."""
        return None

    async def undo(self) -> bool:
        return all(await self._to_the_end(self._undo, self._undos))

    def _undo(self, undo: Undo) -> bool:
        if failure := nodes.restore(undo, run_is_over=False):
            self.leave_outstanding(undo.node, failure)
        else:
            with contextlib.suppress(OSError):  # a full disk must not keep the other nodes down
                self._note(self._cue.name, "undone", node=undo.node)
        return not failure

    def leave_outstanding(self, node: str, why: str) -> None:
        """Makes the node's undo one that `firedamp heal` has yet to do, if it has an undo."""
        if not (undo := next((undo for undo in self._undos if undo.node == node), None)):
            return
        detail = f"{why}. By hand: {nodes.by_hand(undo)}"
        self._watcher.alarm(f"UNDO FAILED: {node} is still down after {self._cue.name}: {detail}")
        with contextlib.suppress(OSError):
            # With the undo again, since its commands were removed if it had seemed to work.
            self._note(self._cue.name, "undo_failed", node=node, undo=[undo], detail=detail)

    async def _to_the_end(self, step: Callable[[S], T], subjects: Sequence[S]) -> list[T]:
        """Takes a blocking step for each node at once. A cancellation waits, or an undo could overtake its fault."""
        steps = asyncio.gather(*(asyncio.to_thread(step, subject) for subject in subjects))
        try:
            return await asyncio.shield(steps)
        except asyncio.CancelledError:
            self._watcher.say(f"Waiting for the step of {self._cue.name} that is under way, so that it can be undone.")
            await asyncio.wait([steps])
            raise
