"""Node faults, through whichever back end a node has. These calls block, and none needs the run."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

import psutil

from firedamp.chaos.backends import command, process
from firedamp.chaos.backends.pods import scaling
from firedamp.chaos.backends.pods.api import ClusterError
from firedamp.record.journal import Undo
from firedamp.spec.plan import Fault
from firedamp.spec.target import Node


def can(node: Node, fault: Fault) -> bool:
    if node.role != fault.role:
        return False
    if node.replica:
        return fault.kind != "pause" and (not fault.selector or fault.selector in node.replica.selected_by)
    return not fault.needs_pods and bool(node.commands_for(fault.kind) or node.process)


def is_up(node: Node, kind: str) -> bool:
    """A node that can't be asked counts as up."""
    if commands := node.commands_for(kind):
        return command.is_up(commands, str(Path.cwd()))
    return process.is_up(node.process) if node.process else True


def undo_for(node: Node, kind: str) -> Undo:
    """The operator's commands come first, where a node has both."""
    where = node.name, kind, socket.gethostname(), str(Path.cwd())
    if commands := node.commands_for(kind):
        return Undo(*where, commands=commands)
    assert node.process
    return Undo(*where, process=node.process, members=process.members(node.process))


def inject(undo: Undo, amend: Callable[[Undo], None]) -> str | None:
    """Why the fault didn't take effect, if it didn't. `amend` journals an undo that has learnt more."""
    try:
        took_effect = command.inject(undo, amend) if undo.commands else process.inject(undo)
        return None if took_effect else "it is still up"
    except (OSError, psutil.Error) as error:
        return str(error)


def restore(undo: Undo, *, run_is_over: bool) -> str | None:
    """Why the undo failed, if it did."""
    try:
        if undo.place and undo.scale:
            scaling.restore(undo.place, undo.scale)
        elif undo.commands:
            command.restore(undo)
        elif undo.host != socket.gethostname():
            return f"it is a process on {undo.host}; heal it there"
        else:
            process.restore(undo, may_be_draining=run_is_over)
    except (OSError, psutil.Error, ClusterError) as error:
        if isinstance(error, OSError) and undo.process and error.filename == os.path.expandvars(undo.process.start[0]):
            return f"its start command can't be run: {error.strerror}"
        return str(error)
    return None


def by_hand(undo: Undo) -> str:
    """What the operator can do in place of this undo. Their own commands are named, and never quoted."""
    if undo.place and undo.scale:
        return scaling.by_hand(undo.place, undo.scale)
    if undo.kind == "revoke":
        return "run the target file's access.restore for that tenant"
    if undo.kind == "regroup":
        return "run the target file's access.regroup for that tenant, with its first group"
    if undo.commands:
        return f"run commands.{undo.kind}.undo of {undo.node}, from the target file"
    if undo.kind not in process.KINDS:
        return "run `firedamp heal` with the version that made the run"
    if undo.kind == "pause" and process.living(undo.members):
        return f"kill -CONT {' '.join(str(member.pid) for member in undo.members)}"
    return f"run process.start of {undo.node}, from the target file"
