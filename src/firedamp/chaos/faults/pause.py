"""Pause: freezes nodes, which keep their connections open and answer nothing."""

from signal import SIGCONT, SIGSTOP

import psutil

from firedamp.chaos.backends.process import SIGNAL_WITHIN_S, OnProcess, living, send_signal, status_of, wait_until
from firedamp.chaos.fault import register_fault
from firedamp.record.journal import Identity


@register_fault
class Pause(OnProcess):
    name = "pause"
    past_tense = "froze"
    ends_process = False
    why_not_on_pods = "pods can't be paused; the plan network-partition shows how to cut one off"

    def signal(self, members: list[Identity]) -> bool:
        send_signal(members, SIGSTOP)
        return wait_until(lambda: list(map(status_of, living(members[:1]))) == [psutil.STATUS_STOPPED], SIGNAL_WITHIN_S)

    def release(self, members: list[Identity], *, run_is_over: bool) -> None:
        send_signal(members, SIGCONT)

    def release_by_hand(self, members: list[Identity]) -> str | None:
        return f"kill -CONT {' '.join(str(member.pid) for member in members)}" if living(members) else None
