"""Kill, drain and pause, through whichever back end a node has. These calls block, and none needs the run."""

import socket
from collections.abc import Callable
from pathlib import Path

import psutil

from firedamp.chaos import command, process
from firedamp.record.journal import Undo
from firedamp.spec.target import Node


def can(node: Node, kind: str) -> bool:
    return bool(node.commands_for(kind) or node.process)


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


def restore(undo: Undo, *, may_be_draining: bool) -> str | None:
    """Why the undo failed, if it did."""
    try:
        if undo.commands:
            command.restore(undo)
        elif undo.host != socket.gethostname():
            return f"it is a process on {undo.host}; heal it there"
        else:
            process.restore(undo, may_be_draining=may_be_draining)
    except (OSError, psutil.Error) as error:
        return str(error)
    return None


def by_hand(undo: Undo) -> str:
    return undo.commands.undo if undo.commands else process.by_hand(undo)
