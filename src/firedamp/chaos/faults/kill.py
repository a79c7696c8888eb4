"""Kill: ends nodes at once, with their work in flight. On pods, it deletes them or kills one process inside."""

from signal import SIGKILL

from firedamp.chaos import in_flight_probes
from firedamp.chaos.backends.pods import processes, removal, replicas
from firedamp.chaos.backends.pods.permissions import Permission, require
from firedamp.chaos.backends.pods.pod_fault import OnPods, PodFault, require_controllers
from firedamp.chaos.backends.process import SIGNAL_WITHIN_S, OnProcess, living, send_signal, wait_until
from firedamp.chaos.fault import register_fault
from firedamp.chaos.sender import Proof, prompt_tokens
from firedamp.judge.floor import fastest_s
from firedamp.record.journal import Identity
from firedamp.spec.plan import Fault
from firedamp.spec.pods import ClusterNamespace, Pod, Pods
from firedamp.spec.target import Node


class _PodKill(PodFault):
    def _would_come_back(self, node: Node) -> bool:
        return bool(self._scheduled.fault.process) or super()._would_come_back(node)

    def _batches(self) -> list[list[Pod]]:
        by_replica = [replicas.pods_of([node]) for node in self._chosen]
        return by_replica if self._scheduled.fault.process else super()._batches()

    def _remove(self, pods: list[Pod]) -> None:
        if name := self._scheduled.fault.process:
            killed = processes.kill(self._place, pods, name)
            self._picker.killed.append(killed)
        else:
            removal.delete(self._place, *pods)

    async def _prove(self, in_flight: int, work: list[int | None]) -> Proof:
        if name := self._scheduled.fault.process:  # whether the rest of the engine notices is part of what is tested
            return self._proof(f"{name} in {self._pod_names}", in_flight, work)
        proof = await super()._prove(in_flight, work)
        return proof._replace(not_covered=proof.not_covered + self._not_covered())

    def _not_covered(self) -> tuple[str, ...]:
        """Says if prefills are so quick that an engine can finish them in the grace that every deleted pod gets."""
        fault, calibration = self._scheduled.fault, self._context.calibration
        if fault.role not in ("prefill", "engine"):
            return ()
        tokens = prompt_tokens(fault, self._manifest, in_flight_probes.PROMPT_SHARE)
        if fastest_s(calibration, tokens) * (1 - in_flight_probes.PREFILL_SHARE) > removal.KUBELET_GRACE_S:
            return ()
        return (
            f"a prefill cut off part-way (one of {tokens:,} tokens may end in the {removal.KUBELET_GRACE_S:g} s that "
            "even a deleted pod gets; raise the fault's prompt_tokens, or name a process)",
        )


@register_fault
class Kill(OnProcess, OnPods):
    name = "kill"
    past_tense = "killed"
    own_keys = "selector", "process"
    needs_work_in_flight = True
    pod_fault = _PodKill

    def signal(self, members: list[Identity]) -> bool:
        send_signal(members, SIGKILL)
        return wait_until(lambda: not living(members), SIGNAL_WITHIN_S)

    def check_pods(self, fault: Fault, place: ClusterNamespace, pods: Pods, able: list[Node]) -> None:
        if fault.process:
            require(place, fault, Permission("get", "pods", "exec"), Permission("create", "pods", "exec"))
        else:
            require(place, fault, Permission("delete", "pods"))
            require_controllers(fault, able)

    def inspect_pods(self, fault: Fault, place: ClusterNamespace, able: list[Node]) -> None:
        if fault.process:
            for node in able:
                processes.find(place, replicas.pods_of([node]), fault.process)
