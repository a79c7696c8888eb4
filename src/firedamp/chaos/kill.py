"""Kill: crashes nodes with work in flight, and starts them again."""

import asyncio

from firedamp.chaos import process
from firedamp.record.journal import Undo
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Fault
from firedamp.spec.target import Node, Target


def victims(fault: Fault, target: Target) -> list[Node]:
    of_role = [node for node in target.nodes if node.role == fault.role]
    able = [node for node in of_role if node.process]
    if len(able) < fault.count:
        raise InputError(
            f"the plan kills {fault.count} {fault.role} node(s), but the target says how to kill {len(able)}: "
            "list them under 'nodes' in a target file, each with its 'process'"
        )
    if fault.count == len(of_role):
        raise InputError(f"the plan kills every {fault.role} node of the target; one must be left standing")
    return able[: fault.count]


def undo_for(nodes: list[Node]) -> list[Undo]:
    running = [(node.name, node.process, process.find(node.process)) for node in nodes if node.process]
    return [Undo(name, spec, found.pid, found.create_time()) for name, spec, found in running if found]


async def inject(undo: list[Undo]) -> list[str]:
    """Returns the nodes that are gone."""
    running = {step.node: found for step in undo if (found := process.find(step.process))}
    for found in running.values():
        found.kill()
    for _ in range(100):
        if not any(map(process.is_alive, running.values())):
            break
        await asyncio.sleep(0.05)
    return [name for name, found in running.items() if not process.is_alive(found)]
