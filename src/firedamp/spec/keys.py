"""Each tenant's credentials. They live here and in request headers, and nowhere else."""

from string import Template

from firedamp.spec.errors import InputError
from firedamp.spec.extras import merged_headers, variables_in
from firedamp.spec.key_sources import FromCommand, FromFile, FromVariable, KeySource, holds_key
from firedamp.spec.scenario import Tenant
from firedamp.spec.target import Target

_SHORTEST_SECRET = 4  # a placeholder such as "x" would be found in any text


class Keys:
    """Each tenant's key and headers. Tenants that name no key of their own are dealt the target's, in turn."""

    def __init__(self, tenants: list[Tenant], target: Target) -> None:
        offered = _offered(target)
        self._secrets: list[str] = []
        self.sources: dict[str, KeySource] = {}
        dealt = 0
        for tenant in tenants:
            if own := _own(tenant, target):
                self.sources[tenant.name] = own
            elif offered:
                self.sources[tenant.name] = offered[dealt % len(offered)]
                dealt += 1
        self.unused = [source.name for source in offered[dealt:]]
        for source in [*offered, *self.sources.values()]:
            self._hide(source.key)
        self._stated = {tenant.name: merged_headers(target.headers, tenant.headers) for tenant in tenants}
        self._headers = {tenant: self._filled(tenant) for tenant in self._stated}
        self.first_tenant = tenants[0].name if tenants else ""  # in whose name the target is asked about itself
        for node in target.nodes:
            commands = repr((node.process and node.process.start[1:], node.commands))
            if any(holds_key(commands, secret) for secret in self._secrets):
                raise InputError(
                    f"a command of {node.name} holds a key, which would be stored; write $VARIABLE instead"
                )

    def of(self, tenant: str) -> str | None:
        return self.sources[tenant].key if tenant in self.sources else None

    def source(self, tenant: str) -> str | None:
        """Where the tenant's key came from, for messages."""
        return self.sources[tenant].name if tenant in self.sources else None

    def headers(self, tenant: str) -> dict[str, str]:
        return self._headers.get(tenant, {})

    def public_headers(self, tenant: str) -> dict[str, str]:
        """Those with no variable. Any other might admit a request that is meant to lack credentials."""
        return {
            name: value for name, value in self.headers(tenant).items() if not variables_in(self._stated[tenant][name])
        }

    def renew(self, source: KeySource, key: str) -> None:
        """The old key stays redacted: replies to it are still on their way, and it may still be valid."""
        self._hide(key)
        source.key = key

    def redact(self, text: str) -> str:
        """Servers quote keys back in their errors."""
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def _hide(self, secret: str) -> None:
        if len(secret) >= _SHORTEST_SECRET and secret not in self._secrets:
            self._secrets = sorted([*self._secrets, secret], key=len, reverse=True)

    def _filled(self, tenant: str) -> dict[str, str]:
        filled = {}
        for name, value in self._stated[tenant].items():
            if name.lower() == "authorization" and tenant in self.sources:
                raise InputError(f"{tenant} has both a key and an Authorization header; give one of them")
            try:
                values = {variable: FromVariable(variable).key for variable in variables_in(value)}
            except InputError:
                raise InputError(
                    f"the header {name} needs ${', $'.join(variables_in(value))} set to one line of ASCII text"
                ) from None
            for secret in values.values():
                self._hide(secret)
                self._hide(secret.rpartition(" ")[2])  # a server quotes what follows "Bearer"
            filled[name] = Template(value).substitute(values)
        return filled


def _offered(target: Target) -> list[KeySource]:
    every_s = target.refresh_keys_every_s
    return [
        *map(FromVariable, target.api_key_env),
        *(FromFile(path, every_s) for path in target.api_key_file),
        *(
            FromCommand(command, f"the target's api_key_command {number}", every_s)
            for number, command in enumerate(target.api_key_command, 1)
        ),
    ]


def _own(tenant: Tenant, target: Target) -> KeySource | None:
    if tenant.api_key_env:
        return FromVariable(tenant.api_key_env)
    if tenant.api_key_file:
        return FromFile(tenant.api_key_file, target.refresh_keys_every_s)
    if tenant.api_key_command:
        return FromCommand(tenant.api_key_command, f"the api_key_command of {tenant.name}", target.refresh_keys_every_s)
    return None
