"""Names the environment variables from which a repro reads the values that its run did not store."""

import re
from collections.abc import Mapping

from firedamp.spec.stored_form import holds_hidden


def variable(kind: str, name: str = "", tenant_number: int | None = None) -> str:
    """A name such as HEADER_X_JWT for a target's value, or TENANT_2_BODY_USER for the second tenant's own."""
    words = [f"tenant {tenant_number}" if tenant_number else "", kind, name]
    return re.sub(r"[^A-Z0-9]+", "_", " ".join(words).upper()).strip("_")


def with_variables(headers: Mapping[str, str], tenant_number: int | None = None) -> dict[str, str]:
    """The stored headers, with a $VARIABLE in place of each hidden value."""
    return {
        name: f"${variable('header', name, tenant_number)}" if holds_hidden(value) else value
        for name, value in headers.items()
    }


def body_variables(body: Mapping[str, object], tenant_number: int | None = None) -> dict[str, str]:
    """The variable of each stored body field that has a hidden value."""
    return {name: variable("body", name, tenant_number) for name, value in body.items() if holds_hidden(value)}
