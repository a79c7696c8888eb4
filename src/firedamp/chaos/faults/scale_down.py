"""Scale down: removes replicas through their workload's `scale` subresource, and scales it back up after."""

import asyncio
import contextlib
import functools
import secrets

from firedamp.chaos.backends.pods import cluster_journal, pod_fault, replicas, scaling
from firedamp.chaos.backends.pods.api import ClusterError
from firedamp.chaos.backends.pods.permissions import Permission, require
from firedamp.chaos.backends.pods.pod_fault import OnPods, PodFault, wait_until
from firedamp.chaos.fault import register_fault
from firedamp.chaos.nodes import new_undo
from firedamp.chaos.sender import Proof
from firedamp.record.journal import ScaledWorkload
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Fault
from firedamp.spec.pods import ClusterNamespace, Pods
from firedamp.spec.target import Node

_HEARTBEAT_EVERY_S = 2.0


class _PodScaleDown(PodFault):
    """Scales a workload down. Meanwhile it renews a heartbeat in the cluster's journal, and looks out for a revert."""

    _heartbeat: asyncio.Task[None] | None = None
    _reverted: str | None = None

    def _would_come_back(self, node: Node) -> bool:
        return True

    async def _take_down(self, calm_period: int) -> None:
        scheduled, place = self._scheduled, self._place
        workload = await asyncio.to_thread(scaling.workload_behind, place, self._pods, self._chosen[0])
        size = await asyncio.to_thread(scaling.size_to_shrink, place, self._pods, workload, scheduled.fault.count)
        await asyncio.to_thread(cluster_journal.check_free, place, workload)
        before, by = size.spec.replicas, f"{scheduled.name} ({secrets.token_hex(4)})"
        self._scale = ScaledWorkload(workload, size.metadata.uid, before, before - scheduled.fault.count, by)
        self._undos = [new_undo(str(workload), scheduled.fault.kind, place=place, scale=self._scale)]
        self._note(scheduled.name, "injecting", undo=self._undos, calm_period=calm_period)
        await self._picker.expect_back(self._serving)
        await self._run_uninterrupted(functools.partial(scaling.shrink, place), [self._scale])
        self._heartbeat = asyncio.create_task(self._send_heartbeats())
        # A StatefulSet removes its pods one after another.
        in_turn_s = (scheduled.fault.count - 1) * max(pod.grace_s for pod in replicas.pods_of(self._serving))
        if not await wait_until(self._has_shrunk, pod_fault.SHOWS_WITHIN_S + in_turn_s) or self._reverted:
            went = f"{len(self._chosen)} Ready replica(s) went, not {scheduled.fault.count}"
            raise ClusterError(self._reverted or f"{workload} was scaled to {self._scale.down}, and {went}")

    async def _has_shrunk(self) -> bool:
        left = {node.name for node in await self._picker.serving()}
        self._chosen = [node for node in self._serving if node.name not in left]
        return bool(self._reverted) or len(self._chosen) >= self._scheduled.fault.count

    async def _prove(self, in_flight: int, work: list[int | None]) -> Proof:
        await self._await_gone()
        scale, names = self._scale, self._pod_names
        return Proof(True, f"scaled {scale.workload} from {scale.before} to {scale.down}, which removed {names}")

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_EVERY_S)
            with contextlib.suppress(ClusterError):
                await asyncio.to_thread(cluster_journal.renew_heartbeat, self._place, self._scale)
                await self._check_for_revert()

    async def _check_for_revert(self) -> None:
        scale = self._scale
        if (now := (await asyncio.to_thread(scaling.size, self._place, scale.workload)).spec.replicas) > scale.down:
            self._reverted = f"{scale.workload} was scaled to {scale.down}, and something else set it back to {now}"
        elif await asyncio.to_thread(cluster_journal.is_removed, self._place, scale):
            self._reverted = self._reverted or f"a guardian restored {scale.workload} before the fault was over"

    async def ended_early(self) -> str | None:
        try:
            await self._check_for_revert()
        except ClusterError as error:
            return self._reverted or f"{self._scale.workload} is not known to have stayed down: {error}"
        return self._reverted

    async def undo(self) -> bool:
        if self._heartbeat:
            self._heartbeat.cancel()
        return await super().undo()


@register_fault
class ScaleDown(OnPods):
    name = "scale-down"
    is_graceful = True
    stays_down_on_pods = True
    pod_fault = _PodScaleDown

    def needs_pods(self, fault: Fault) -> bool:
        return True

    def describe_nodes(self, fault: Fault, names: str) -> str:
        return f"{fault.role} by {fault.count} replica(s), which its controller chooses"

    def check_overlap(self, fault: Fault, earlier: list[Fault]) -> None:
        if any((other.kind, other.role) == (fault.kind, fault.role) for other in earlier):
            raise InputError("the plan overlaps two scale-downs of one role; give one of them a larger 'count' instead")

    def check_pods(self, fault: Fault, place: ClusterNamespace, pods: Pods, able: list[Node]) -> None:
        for workload in {scaling.workload_behind(place, pods, node) for node in able}:
            verbs = "get", "patch"
            scale = [Permission(verb, workload.resource, "scale", workload.group, workload.name) for verb in verbs]
            require(place, fault, *scale, *(Permission(verb, "configmaps", name=place.journal) for verb in verbs))
            if not cluster_journal.check_free(place, workload):
                require(place, fault, Permission("create", "configmaps"))
            scaling.size_to_shrink(place, pods, workload, fault.count)
