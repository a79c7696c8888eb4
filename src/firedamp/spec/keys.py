"""Credentials, read from the environment or from files. They live here and in request headers, and nowhere else."""

import os
import re
from pathlib import Path

from firedamp.spec.errors import InputError
from firedamp.spec.scenario import Tenant
from firedamp.spec.target import Target

_SHORTEST_SECRET = 4  # a placeholder such as "x" would be found in any text


class Keys:
    """Each tenant's key. Tenants that name none of their own are dealt the target's, in turn."""

    def __init__(self, tenants: list[Tenant], target: Target) -> None:
        offered = [*map(_from_env, target.api_key_env), *map(_from_file, target.api_key_file)]
        self._found: dict[str, tuple[str, str]] = {}
        dealt = 0
        for tenant in tenants:
            if tenant.api_key_env:
                self._found[tenant.name] = _from_env(tenant.api_key_env)
            elif tenant.api_key_file:
                self._found[tenant.name] = _from_file(tenant.api_key_file)
            elif offered:
                self._found[tenant.name] = offered[dealt % len(offered)]
                dealt += 1
        self.unused = [source for _, source in offered[dealt:]]
        keys = {key for key, _ in [*offered, *self._found.values()] if len(key) >= _SHORTEST_SECRET}
        self._secrets = sorted(keys, key=len, reverse=True)
        for node in target.nodes:
            commands = repr((node.process and node.process.start[1:], node.commands))
            if any(re.search(rf"(?<![\w/.-]){re.escape(key)}(?![\w/.-])", commands) for key in keys):
                raise InputError(
                    f"a command of {node.name} holds a key, which would be stored; write $VARIABLE instead"
                )

    def of(self, tenant: str) -> str | None:
        return self._found[tenant][0] if tenant in self._found else None

    def source(self, tenant: str) -> str | None:
        """Where the tenant's key came from, for messages."""
        return self._found[tenant][1] if tenant in self._found else None

    def redact(self, text: str) -> str:
        """Servers quote keys back in their errors."""
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text


def _from_env(name: str) -> tuple[str, str]:
    if name not in os.environ:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", name):
            # Not quoted, since it may be the key itself.
            raise InputError("api-key-env takes the name of an environment variable that is set, not the key itself")
        raise InputError(f"the environment variable {name}, which should hold a key, is not set")
    return _checked(os.environ[name], f"${name}")


def _from_file(name: str) -> tuple[str, str]:
    try:
        return _checked(Path(name).read_text(encoding="utf-8-sig", errors="replace"), name)
    except OSError as error:
        raise InputError(f"{name}: cannot read the key file: {error.strerror}") from None


def _checked(text: str, source: str) -> tuple[str, str]:
    key = text.strip()
    if not key:
        raise InputError(f"the key in {source} is empty")
    if not re.fullmatch(r"[ -~]+", key):
        raise InputError(f"the key in {source} must be one line of ASCII text")
    return key, source
