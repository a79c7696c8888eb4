"""The command back end: the operator's own inject, undo and verify commands, which covers SSH, Docker and Slurm."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

import psutil
from msgspec.structs import replace

from firedamp.chaos.backends import process
from firedamp.record.journal import Undo
from firedamp.spec.target import Commands

_VERIFY_WITHIN_S = 5.0  # for a kill or a pause to show; a drain may take the command's whole timeout


def _run(command: str, folder: str, timeout_s: float, before: Callable[[int], None] = lambda _: None) -> str | None:
    """What went wrong, if anything. The command starts only once `before` has had its shell's id.

    Output is dropped, since it may hold the operator's secrets.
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


def is_up(commands: Commands, folder: str) -> bool:
    return _run(commands.verify, folder, commands.timeout_s) is None


def run_inject(undo: Undo, amend: Callable[[Undo], None]) -> str | None:
    """What went wrong, if anything. `amend` journals the command's shell, so that its undo can't overtake it."""
    assert undo.commands

    def journal_shell(pid: int) -> None:
        amend(replace(undo, members=[process.identify(psutil.Process(pid))]))

    return _run(undo.commands.inject, undo.folder, undo.commands.timeout_s, journal_shell)


def inject(undo: Undo, amend: Callable[[Undo], None]) -> bool:
    """Whether `verify` now says that the node is down. Raises OSError if it isn't, and the command failed."""
    assert undo.commands
    failure = run_inject(undo, amend)
    give_up_at = time.monotonic() + (undo.commands.timeout_s if undo.kind == "drain" else _VERIFY_WITHIN_S)
    while is_up(undo.commands, undo.folder):
        if failure:
            raise ChildProcessError(f"its inject command {failure}")
        if time.monotonic() > give_up_at:
            return False
        time.sleep(0.2)
    return True


def restore(undo: Undo) -> None:
    """An undo may fail because there is nothing to undo, as `docker unpause` does; then the node is up."""
    assert undo.commands
    # The inject command outlives a run that is killed, and must not land after its undo.
    if not process.soon(lambda: not process.living(undo.members), undo.commands.timeout_s):
        os.killpg(undo.members[0].pid, signal.SIGKILL)
    failure = _run(undo.commands.undo, undo.folder, undo.commands.timeout_s)
    if failure and not is_up(undo.commands, undo.folder):
        raise ChildProcessError(f"its undo command {failure}")
