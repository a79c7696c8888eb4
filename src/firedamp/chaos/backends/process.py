"""The process back end: nodes on this machine, known by a pid file and a start command.

A fault takes the node's descendants too, since engines run their schedulers in child processes.
"""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import psutil

from firedamp.chaos.fault import NodeFaultKind, kind_named, kinds_of
from firedamp.chaos.nodes import NodeBackend, new_undo, not_up, register_node_backend
from firedamp.record.journal import Identity, Undo
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Fault
from firedamp.spec.target import Node, Process, Target

_CLOCK_SLACK_S = 2.0  # the kernel gives the time of boot, from which start times count, in whole seconds
SIGNAL_WITHIN_S = 5.0
_STARTS_UP_S = 0.5  # a start command that fails in this time is a failed undo; a later failure is a failed recovery


def find(process: Process) -> psutil.Process | None:
    """Finds the running node. A process that started after the pid file was written has only inherited its id."""
    try:
        pid_file = Path(process.pid_file)
        found = psutil.Process(int(pid_file.read_text()))
        ours = found.create_time() <= pid_file.stat().st_mtime + _CLOCK_SLACK_S
        return found if ours and status_of(found) else None
    except (OSError, ValueError, psutil.Error):
        return None


def status_of(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.is_running() and (status := process.status()) != psutil.STATUS_ZOMBIE:
            return status
    return None


def identify(process: psutil.Process) -> Identity:
    return Identity(process.pid, round(process.create_time() - psutil.boot_time(), 2), psutil.boot_time())


def members(process: Process) -> list[Identity]:
    identities = []
    with contextlib.suppress(psutil.NoSuchProcess):
        root = find(process)
        for member in [root, *root.children(recursive=True)] if root else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                identities.append(identify(member))
    return identities


def living(identities: list[Identity]) -> list[psutil.Process]:
    found_alive = []
    for identity in identities:
        with contextlib.suppress(psutil.NoSuchProcess):
            found = psutil.Process(identity.pid)
            now = identify(found)
            # The time of boot moves when the clock is set, but not as far as a reboot moves it.
            same = (
                abs(now.after_boot_s - identity.after_boot_s) < 0.015 and abs(now.booted_at - identity.booted_at) < 30
            )
            if same and status_of(found):
                found_alive.append(found)
    return found_alive


def send_signal(identities: list[Identity], number: signal.Signals) -> None:
    for process in living(identities):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def wait_until(condition: Callable[[], object], within_s: float) -> bool:
    give_up_at = time.monotonic() + within_s
    while not (held := bool(condition())) and time.monotonic() < give_up_at:
        time.sleep(0.02)
    return held


def _start(process: Process, folder: str) -> None:
    log_path = Path(f"{process.pid_file}.log")
    with log_path.open("ab") as log:
        # In a session of its own, so that it outlives this run and its Ctrl-C.
        node = subprocess.Popen(
            list(map(os.path.expandvars, process.start)),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    Path(process.pid_file).write_text(f"{node.pid}\n")  # at once, so that no second undo starts another
    with contextlib.suppress(subprocess.TimeoutExpired):
        if status := node.wait(_STARTS_UP_S):
            raise ChildProcessError(f"its start command exited with {status}; see {log_path}")


def _why_not_restartable(process: Process) -> str | None:
    """Returns what would keep the node from starting, which would otherwise show only once it is dead."""
    words = list(map(os.path.expandvars, process.start))
    if unset := re.search(r"\$\{?([A-Z_][A-Z0-9_]*)", " ".join(words)):
        return f"its start command needs ${unset[1]}, which is not set"
    if not shutil.which(words[0]):
        return "the program that its start command names is not found"
    if not all(os.access(path, os.W_OK) for path in (process.pid_file, Path(process.pid_file).parent)):
        return f"{process.pid_file} or its folder can't be written"
    return None


class OnProcess(NodeFaultKind):
    """A kind of fault that a process can have. After `release`, a node that no longer runs is started again."""

    ends_process: ClassVar[bool] = True

    def signal(self, members: list[Identity]) -> bool:
        """Signals the node, which is the first member, and returns whether it is now down."""
        raise NotImplementedError

    def release(self, members: list[Identity], *, run_is_over: bool) -> None:
        """Undoes the signal or waits for its effect to end. It is safe to repeat."""

    def release_by_hand(self, members: list[Identity]) -> str | None:
        return None


@register_node_backend
class ProcessBackend(NodeBackend):
    name = "process"
    precedence = 30

    def reaches(self, node: Node, kind: str) -> bool:
        return bool(node.process) and kind in kinds_of(OnProcess)

    def is_up(self, node: Node, kind: str) -> bool:
        found = find(node.process) if node.process else None
        return found is not None and status_of(found) != psutil.STATUS_STOPPED

    def describe_node(self, node: Node) -> str | None:
        """Names what the pid file points to now, so that a wrong one shows before anything is signalled."""
        running = node.process and find(node.process)
        return f"{node.name} (pid {running.pid}, {running.name()})" if running else None

    def check_nodes(self, fault: Fault, nodes: list[Node], target: Target) -> None:
        for node in nodes:
            assert node.process
            wish = f"the plan would {fault.kind} {node.name}"
            if not self.is_up(node, fault.kind):
                raise not_up(node, fault.kind, f"{node.process.pid_file} names no running process")
            if kind_named(fault.kind, OnProcess).ends_process and (why := _why_not_restartable(node.process)):
                raise InputError(f"{wish}, and could not bring it back: {why}")
            if os.getpid() in {member.pid for member in members(node.process)}:
                raise InputError(f"{wish}, and {node.process.pid_file} names a parent of this very run")

    def undo_for(self, node: Node, kind: str) -> Undo:
        assert node.process
        return new_undo(node.name, kind, process=node.process, members=members(node.process))

    def inject(self, undo: Undo, amend: Callable[[Undo], None]) -> bool:
        return bool(living(undo.members[:1])) and kind_named(undo.kind, OnProcess).signal(undo.members)

    def restore(self, undo: Undo, *, run_is_over: bool) -> None:
        assert undo.process
        if undo.host != socket.gethostname():
            raise OSError(f"it is a process on {undo.host}; heal it there")
        kind_named(undo.kind, OnProcess).release(undo.members, run_is_over=run_is_over)
        try:
            if not find(undo.process):
                _start(undo.process, undo.folder)
        except OSError as error:
            if error.filename == os.path.expandvars(undo.process.start[0]):  # which may hold a secret
                raise OSError(f"its start command can't be run: {error.strerror}") from None
            raise

    def by_hand(self, undo: Undo) -> str:
        release = kind_named(undo.kind, OnProcess).release_by_hand(undo.members)
        return release or f"run process.start of {undo.node}, from the target file"
