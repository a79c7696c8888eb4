"""Refuses, before a run starts, a fault that the target gives no way to carry out."""

import uvloop

from firedamp.chaos import nodes, schedule
from firedamp.chaos.backends import process
from firedamp.chaos.backends.pods import guards
from firedamp.chaos.faults import engine_hooks, force_rejections
from firedamp.chaos.health import NodeHealth
from firedamp.record.manifest import Manifest
from firedamp.spec.errors import InputError
from firedamp.spec.harmless import shown_url
from firedamp.spec.keys import Keys
from firedamp.spec.lengths import Lengths
from firedamp.wire.engine import HOOKS


def check_plan(manifest: Manifest, keys: Keys) -> None:
    """Changes nothing, and runs none of the operator's commands."""
    guards.check_plan(manifest.target, schedule.acts(manifest))
    for fault in manifest.plan.faults if manifest.plan else []:
        if fault.prompt_tokens:
            Lengths(fault.prompt_tokens, manifest.target.limits)
        if fault.kind == "force-rejections":
            force_rejections.kinds(fault, manifest)
        if fault.kind in HOOKS:
            uvloop.run(engine_hooks.check_offered(manifest.target, fault.kind, keys))


def check_nodes(manifest: Manifest, health: NodeHealth) -> None:
    """Every node that the plan will take down must be up, by the same test that will show it to be down."""
    acts = schedule.acts(manifest)
    guards.check_processes(manifest.target, acts)
    chosen = {
        (node.name, scheduled.fault.kind): node for act in acts for scheduled in act.members for node in scheduled.nodes
    }
    for (name, kind), node in chosen.items():
        by_process = None if node.commands_for(kind) else node.process
        if not nodes.is_up(node, kind):
            sign = f"{by_process.pid_file} names no running process" if by_process else "its verify command fails"
            raise InputError(
                f"the plan would {kind} {name}, which is not up: {sign}. `firedamp heal` undoes earlier faults"
            )
        if node.url and not uvloop.run(health.healthy(node)):
            hint = "; leave 'port' out if pods can't be reached from here" * bool(node.replica)
            url = shown_url(node.url)
            raise InputError(f"the plan would {kind} {name}, and {url}/health says that it is not up{hint}")
        if by_process and kind != "pause" and (why := process.why_not_restartable(by_process)):
            raise InputError(f"the plan would {kind} {name}, and could not bring it back: {why}")
        if by_process and process.holds_us(by_process):
            raise InputError(f"the plan would {kind} {name}, and {by_process.pid_file} names a parent of this very run")
