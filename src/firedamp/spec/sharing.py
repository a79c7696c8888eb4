"""Who may share cached state with whom, phase by phase, and which of those boundaries the target has been told of."""

import itertools
import operator
from collections.abc import Mapping
from urllib.parse import quote

from firedamp.spec.keys import Keys
from firedamp.spec.scenario import Scenario, Sharing, Tenant
from firedamp.spec.target import Target

Groups = dict[str, str]  # each tenant's group, by a name that is fit for a header


def _group(tenant: Tenant, scope: Sharing) -> str:
    """Names a tenant's group. With no team or organisation named, it is alone in its own."""
    if scope == "everyone":
        return scope
    if scope == "org" and tenant.org:
        kind, names = "org", [tenant.org]
    elif scope != "user" and tenant.team:
        kind, names = "team", [*filter(None, [tenant.org]), tenant.team]
    else:
        kind, names = "user", [tenant.name]
    return f"{kind}:{'/'.join(quote(name, safe='') for name in names)}"


def _scope(tenant: Tenant, scenario: Scenario) -> Sharing:
    """Returns a tenant's scope of sharing, which `kept_apart` can only narrow."""
    levels: dict[Sharing, str | None] = {"user": tenant.name, "team": tenant.team, "org": tenant.org}
    return next(
        (level for level, name in levels.items() if level == scenario.sharing or name in scenario.kept_apart),
        "everyone",
    )


def _merged_by(name: str, tenant: Tenant, scenario: Scenario) -> bool:
    """Whether a merge of `name` takes this tenant along. Those kept apart stay so."""
    names = [tenant.name, tenant.team, tenant.org]
    return name in names and not any(narrower in scenario.kept_apart for narrower in names[: names.index(name)])


def groups_by_phase(scenario: Scenario) -> list[Groups]:
    """The groups in each phase. The last entry, and so index -1, holds those from before any change."""
    first = groups = {tenant.name: _group(tenant, _scope(tenant, scenario)) for tenant in scenario.tenants}
    by_phase = []
    for phase in scenario.phases:
        if phase.change and phase.change.merge:
            members = itertools.product(phase.change.merge, scenario.tenants)
            merging = [groups[tenant.name] for name, tenant in members if _merged_by(name, tenant, scenario)]
            groups = {tenant: merging[0] if group in merging else group for tenant, group in groups.items()}
        elif phase.change and (leaver := phase.change.leave):
            alone = _group(Tenant(leaver), "user")
            while any(group == alone for tenant, group in groups.items() if tenant != leaver):
                alone += "+"  # those that it leaves keep the name
            groups = groups | {leaver: alone}
        by_phase.append(groups)
    return [*by_phase, first]


def revoked_by_phase(scenario: Scenario) -> list[set[str]]:
    """Lists the tenants whose keys are revoked by each phase, indexed as `groups_by_phase` is."""
    revoked = ({phase.change.revoke} if phase.change and phase.change.revoke else set() for phase in scenario.phases)
    return [*itertools.accumulate(revoked, operator.or_), set()]


def identities(scenario: Scenario, target: Target, keys: Keys) -> dict[str, int]:
    """Gives tenants that look alike to the target the same number. Those whose group we state are left out."""
    numbers: dict[str, int] = {}
    found = {}
    for tenant in scenario.tenants:
        name, salt = tenant.name, (target.body | tenant.body).get("cache_salt")
        headers = {header.lower(): value for header, value in keys.headers(name).items()}
        if target.group_header:
            shown = headers.get(target.group_header.lower())
        elif target.groups_by == "cache_salt":
            shown = salt
        else:
            secret = sorted(keys.credential_headers(name).items())
            shown = repr((keys.of(name), secret, salt))
        if shown is not None:
            found[name] = numbers.setdefault(repr(shown), len(numbers))
    return found


def groups_seen_by_target(groups: Groups, identities: Mapping[str, int]) -> Groups:
    """Merges groups whose members look alike to the target, since it can't be blamed for joining them."""
    first_with: dict[int, str] = {}
    for tenant, identity in identities.items():
        kept, joined = groups[first_with.setdefault(identity, tenant)], groups[tenant]
        if kept != joined:
            groups = {name: kept if group == joined else group for name, group in groups.items()}
    return groups
