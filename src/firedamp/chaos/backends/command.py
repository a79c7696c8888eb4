"""The command back end: the operator's own inject, undo and verify commands, which covers SSH, Docker and Slurm."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from msgspec.structs import replace

from firedamp.chaos.backends import process
from firedamp.chaos.fault import NodeFaultKind, kind_named
from firedamp.chaos.nodes import NodeBackend, new_undo, not_up, register_node_backend
from firedamp.record.journal import Undo
from firedamp.spec.plan import Fault
from firedamp.spec.target import Commands, Node, Target

_VERIFY_WITHIN_S = 5.0  # for a fault to show; a graceful one may take the command's whole timeout
_ACCESS_BY_HAND = {
    "revoke": "run the target file's access.restore for that tenant",
    "regroup": "run the target file's access.regroup for that tenant, with its first group",
}


def _run(command: str, folder: str, timeout_s: float, before: Callable[[int], None] = lambda _: None) -> str | None:
    """Runs a command, and returns what went wrong, if anything.

    It starts only once `before` has had its shell's id. Output is dropped, since it may hold the operator's secrets.
    """
    gated = ["/bin/sh", "-c", 'read -r _ && eval "$0" </dev/null', command]
    quiet = subprocess.DEVNULL
    # In a session of its own: Ctrl-C must not cut an undo short, nor reach a server that it has started.
    with subprocess.Popen(
        gated, cwd=folder, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as shell:
        assert shell.stdin
        before(shell.pid)
        shell.stdin.write(b"\n")
        shell.stdin.close()
        try:
            return f"exited with {status}" if (status := shell.wait(timeout_s)) else None
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            return f"did not end in {timeout_s:g} s"


def _verify(commands: Commands, folder: str) -> bool:
    return _run(commands.verify, folder, commands.timeout_s) is None


def run_inject(undo: Undo, amend: Callable[[Undo], None]) -> str | None:
    """Runs the inject command, and returns what went wrong. Its shell is journalled, so the undo can't overtake it."""
    assert undo.commands

    def journal_shell(pid: int) -> None:
        amend(replace(undo, members=[process.identify(psutil.Process(pid))]))

    return _run(undo.commands.inject, undo.folder, undo.commands.timeout_s, journal_shell)


@register_node_backend
class CommandBackend(NodeBackend):
    name = "command"
    precedence = 20

    def reaches(self, node: Node, kind: str) -> bool:
        return bool(node.commands_for(kind))

    def is_up(self, node: Node, kind: str) -> bool:
        commands = node.commands_for(kind)
        return not commands or _verify(commands, str(Path.cwd()))

    def check_nodes(self, fault: Fault, nodes: list[Node], target: Target) -> None:
        if down := next((node for node in nodes if not self.is_up(node, fault.kind)), None):
            raise not_up(down, fault.kind, "its verify command fails")

    def undo_for(self, node: Node, kind: str) -> Undo:
        return new_undo(node.name, kind, commands=node.commands_for(kind))

    def inject(self, undo: Undo, amend: Callable[[Undo], None]) -> bool:
        assert undo.commands
        is_graceful = kind_named(undo.kind, NodeFaultKind).is_graceful
        failure = run_inject(undo, amend)
        give_up_at = time.monotonic() + (undo.commands.timeout_s if is_graceful else _VERIFY_WITHIN_S)
        while _verify(undo.commands, undo.folder):
            if failure:
                raise ChildProcessError(f"its inject command {failure}")
            if time.monotonic() > give_up_at:
                return False
            time.sleep(0.2)
        return True

    def restore(self, undo: Undo, *, run_is_over: bool) -> None:
        """Runs the undo command. It may fail if the node is up already, as `docker unpause` does."""
        assert undo.commands
        # The inject command outlives a run that is killed, and must not land after its undo.
        if not process.wait_until(lambda: not process.living(undo.members), undo.commands.timeout_s):
            os.killpg(undo.members[0].pid, signal.SIGKILL)
        failure = _run(undo.commands.undo, undo.folder, undo.commands.timeout_s)
        if failure and not _verify(undo.commands, undo.folder):
            raise ChildProcessError(f"its undo command {failure}")

    def by_hand(self, undo: Undo) -> str:
        return _ACCESS_BY_HAND.get(undo.kind, f"run commands.{undo.kind}.undo of {undo.node}, from the target file")
