"""Makes the forms of a target and a scenario that are stored: with no command, and only the public values."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import asdict, replace

from firedamp.spec.redaction import HIDDEN, shown_body, shown_headers, shown_url
from firedamp.spec.scenario import Scenario, Tenant
from firedamp.spec.target import Commands, Node, NodeCommands, Process, Target

# The fields that the functions below change.
TARGET_FIELDS = ("url", "headers", "body", "api_key_command", "access", "nodes")
TENANT_FIELDS = ("headers", "body", "api_key_command")


def stored_target(target: Target) -> Target:
    access = target.access
    return replace(
        target,
        url=target.shown_url,
        headers=shown_headers(target.headers),
        body=shown_body(target.body),
        api_key_command=[HIDDEN for _ in target.api_key_command],
        access=replace(
            access,
            revoke=access.revoke and HIDDEN,
            restore=access.restore and HIDDEN,
            regroup=access.regroup and HIDDEN,
        ),
        nodes=[_stored_node(node) for node in target.nodes],
    )


def stored_tenant(tenant: Tenant) -> Tenant:
    return replace(
        tenant,
        headers=shown_headers(tenant.headers),
        body=shown_body(tenant.body),
        api_key_command=tenant.api_key_command and HIDDEN,
    )


def stored_scenario(scenario: Scenario) -> Scenario:
    return replace(scenario, tenants=[stored_tenant(tenant) for tenant in scenario.tenants])


def stored_process(process: Process | None) -> Process | None:
    return process and replace(process, start=[HIDDEN])


def stored_commands(commands: Commands | None) -> Commands | None:
    return commands and replace(commands, inject=HIDDEN, undo=HIDDEN, verify=HIDDEN)


def _stored_node(node: Node) -> Node:
    return replace(
        node,
        url=node.url and shown_url(node.url),
        process=stored_process(node.process),
        commands=NodeCommands(**{kind: stored_commands(each) for kind, each in asdict(node.commands).items()}),
    )


def holds_hidden(value: object) -> bool:
    """Whether something within this value was left out when it was stored."""
    return HIDDEN.encode() in msgspec.json.encode(value)


def hidden_fields(owner: Target | Tenant, fields: Iterable[str]) -> list[str]:
    return [field for field in fields if holds_hidden(getattr(owner, field))]
