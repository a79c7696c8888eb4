"""Crashes one named process in a pod. It needs a shell there, and no other program."""

import contextlib
import re
import time
from typing import NamedTuple

from firedamp.chaos.backends.pods import api, replicas
from firedamp.chaos.backends.pods.api import ClusterError
from firedamp.spec.pods import ClusterNamespace, Pod

_LIST = 'for file in /proc/[0-9]*/stat; do read -r line <"$file" && echo "$line"; done 2>/dev/null'
_STAT = re.compile(r"^(\d+) \((.*)\) [^ZX](?: \S+){18} (\d+) ", re.MULTILINE)
_NAME_CHARS = 15  # all that the kernel keeps
_GONE_WITHIN_S = 10.0


class Running(NamedTuple):
    pid: int
    name: str
    started: str


def _running(place: ClusterNamespace, pod: Pod) -> list[Running]:
    printed = api.run_in(place, pod, _LIST)
    if not (found := sorted(Running(int(pid), name, started) for pid, name, started in _STAT.findall(printed))):
        raise ClusterError(f"cannot list the processes of {pod.name}, which takes sh in its container {pod.container}")
    return found


def find(place: ClusterNamespace, pods: list[Pod], name: str) -> tuple[Pod, Running]:
    """Finds the first process of that name, in the first of a replica's pods that has one."""
    seen: list[Running] = []
    for pod in pods:
        seen += (running := _running(place, pod))
        if found := next((each for each in running if each.name == name[:_NAME_CHARS] and each.pid != 1), None):
            return pod, found
    if any(each.name == name[:_NAME_CHARS] for each in seen):
        raise ClusterError(
            f"{name} is the first process of its container in {pods[0].name}, which the kernel shields from signals "
            "sent inside it; leave 'process' out to delete the pod"
        )
    raise ClusterError(f"{pods[0].name} runs no {name}, but: {', '.join(sorted({each.name for each in seen}))}")


def _restarts(place: ClusterNamespace, pod: Pod) -> int | None:
    """Returns how often the pod's container has restarted, or None unless it is running."""
    found = replicas.still_there(place, pod)
    statuses = found.status.container_statuses if found else []
    return next(
        (each.restart_count for each in statuses if each.name == pod.container and "running" in each.state), None
    )


class KilledProcess(NamedTuple):
    pod: Pod
    name: str
    count_before: int  # how many ran before


def _count(place: ClusterNamespace, pod: Pod, name: str) -> int:
    return sum(each.name == name for each in _running(place, pod))


def runs_again(place: ClusterNamespace, killed: KilledProcess) -> bool:
    """Whether the killed process runs again. A pod may go on being Ready without it."""
    try:
        return _count(place, killed.pod, killed.name) >= killed.count_before
    except ClusterError:
        return False


def kill(place: ClusterNamespace, pods: list[Pod], name: str) -> KilledProcess:
    """Kills a named process, and raises unless it is then gone, alone or with its container."""
    pod, found = find(place, pods, name)
    killed = KilledProcess(pod, found.name, _count(place, pod, found.name))
    if (restarts := _restarts(place, pod)) is None:
        raise ClusterError(f"{pod.name} was gone already")
    said = api.run_in(place, pod, f"kill -KILL {found.pid}").strip()
    give_up_at = time.monotonic() + _GONE_WITHIN_S
    while _restarts(place, pod) == restarts:
        with contextlib.suppress(ClusterError):  # the container may be going down
            if found not in _running(place, pod):
                break
        if time.monotonic() > give_up_at:
            raise ClusterError(f"{name} still runs in {pod.name}" + (f" ({said})" if said else ""))
        time.sleep(0.2)
    return killed
