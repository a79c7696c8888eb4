"""The data that a repro script holds: the parts of each prompt, each body around it, and what to look for."""

import hashlib
import itertools
import json
import math
from typing import Any

from msgspec.structs import replace

from firedamp.drive.bodies import Bodies
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record
from firedamp.report.repro.evidence import Evidence
from firedamp.report.repro.variables import body_variables, with_variables
from firedamp.spec.extras import merged_headers, variables_in
from firedamp.spec.scenario import Tenant
from firedamp.spec.sharing import groups_by_phase
from firedamp.spec.stored_form import holds_hidden
from firedamp.traffic import costs
from firedamp.traffic.codes import CodeKind

_BLOCKS = 3  # of each tenant's, which the script repeats; all cost the same
_ATTEMPTS = 3
_ATTEMPTS_A_REPLICA = 3  # random routing then misses one bad replica under 5% of the time


def case_of(evidence: Evidence, manifest: Manifest) -> dict[str, Any]:
    """The case for one finding, from a manifest as it is stored."""
    manifest = _with_stand_in_salts(manifest)
    target, probe, bodies = manifest.target, _flat(evidence.probe, manifest), Bodies(manifest)
    # With no donor, a short request must show that the target serves at all.
    donors = evidence.donors or [replace(probe, request_id="control", blocks=1, prompt_tokens=256, credential="own")]
    donors = [replace(_flat(donor, manifest), pad_words=0, needle_block=None) for donor in donors]
    named = {probe.tenant, *(donor.tenant for donor in donors), *(mark.source_tenant for mark in probe.marks)}
    variables, groups = _key_variables(manifest), groups_by_phase(manifest.scenario)[-1]
    tenants: dict[str, dict[str, Any]] = {
        tenant.name: {
            "key_env": variables[tenant.name],
            "headers": bodies.headers(
                replace(probe, group=groups[tenant.name]),
                merged_headers(with_variables(target.headers), with_variables(tenant.headers, number)),
            ),
            "body_env": body_variables({name: value for name, value in target.body.items() if name not in tenant.body})
            | body_variables(tenant.body, number),
            "dye": " ".join(bodies.canaries.dye[tenant.name]),
            "blocks": _pieces(bodies, replace(probe, tenant=tenant.name, needle_block=None))[1][1 : 1 + _BLOCKS],
        }
        for number, tenant in enumerate(manifest.scenario.tenants, 1)
        if tenant.name in named
    }
    audit = manifest.audit
    return {
        "finding": ", ".join(evidence.findings),
        "seen": f"{manifest.started_at:%Y-%m-%d}, by Firedamp {manifest.firedamp}",
        "url": None if holds_hidden(target.url) else target.url,
        "hidden": _hidden_variables(tenants, manifest),
        "path": target.path,
        "ca_pem": target.ca_pem,
        "attempts": max(audit.repeats, _ATTEMPTS_A_REPLICA * audit.replicas) if audit else _ATTEMPTS,
        "look_for": _look_for(evidence, manifest),
        "opening": _pieces(bodies, probe)[1][0],
        "probe": _request(bodies, probe) | {"key": probe.credential},
        "donors": [_request(bodies, donor) for donor in donors],
        "tenants": tenants,
    }


def _with_stand_in_salts(manifest: Manifest) -> Manifest:
    """Puts a stand-in where each stated `cache_salt` was, which keeps who shares with whom."""

    def salted(body: dict[str, Any], stand_in: str) -> dict[str, Any]:
        return body | {"cache_salt": stand_in} if "cache_salt" in body else body

    def of_tenant(tenant: Tenant) -> Tenant:
        identity = manifest.identities.get(tenant.name, tenant.name)
        return replace(tenant, body=salted(tenant.body, f"tenant {identity!r}"))

    return replace(
        manifest,
        target=replace(manifest.target, body=salted(manifest.target.body, "target")),
        scenario=replace(manifest.scenario, tenants=[of_tenant(tenant) for tenant in manifest.scenario.tenants]),
    )


def _hidden_variables(tenants: dict[str, dict[str, Any]], manifest: Manifest) -> list[str]:
    """The variables that stand for values which were not stored, as against those that the user's headers name."""
    stated = [manifest.target.headers, *(tenant.headers for tenant in manifest.scenario.tenants)]
    users_own = {name for headers in stated for value in headers.values() for name in variables_in(value)}
    names = []
    for tenant in tenants.values():
        names += [name for value in tenant["headers"].values() for name in variables_in(value)]
        names += tenant["body_env"].values()
    return [name for name in dict.fromkeys(names) if name not in users_own]


def _flat(record: Record, manifest: Manifest) -> Record:
    """Recasts a request as one document of its tenant's, about as long, which is all that a script can send."""
    added = costs.of_parts(manifest.costs, record.parts, record.tools) / manifest.costs.of(record.tenant).block
    return replace(record, blocks=record.blocks + math.ceil(added), parts=[], tools=False, author=None, endpoint=None)


def _key_variables(manifest: Manifest) -> dict[str, str]:
    """Deals key variables as `Keys` does. A key file or command stays on this machine, so API_KEY stands in for it."""
    target = manifest.target
    offered = itertools.cycle(
        [*target.api_key_env, *["API_KEY"] * (target.key_count - len(target.api_key_env))] or ["API_KEY"]
    )
    return {
        tenant.name: tenant.api_key_env
        or ("API_KEY" if tenant.api_key_file or tenant.api_key_command else next(offered))
        for tenant in manifest.scenario.tenants
    }


def _pieces(bodies: Bodies, record: Record) -> tuple[dict[str, Any], list[str]]:
    """The body and the prompt's lines, from the code that sent them, with few blocks and a blank for each code."""
    blanks: dict[CodeKind, str] = {kind: f"<{kind}>" for kind in bodies.canaries.planted(record)}
    short = replace(record, blocks=_BLOCKS, needle_block=None if record.needle_block is None else 0)
    body = json.loads(b"".join(bodies.build(short, blanks).chunks))
    holder, name = (body, "prompt") if "prompt" in body else (body["messages"][-1], "content")
    prompt, holder[name] = holder[name], "<prompt>"
    if "cache_salt" in body:  # the run's own salts are secrets too, in vLLM's eyes
        body["cache_salt"] = hashlib.blake2b(repr(body["cache_salt"]).encode(), digest_size=16).hexdigest()
    return body, prompt.splitlines(keepends=True)


def _request(bodies: Bodies, record: Record) -> dict[str, Any]:
    body, (_, *lines) = _pieces(bodies, record)
    needle = {} if record.needle_block is None else {"needle": lines.pop(0), "needle_before_block": record.needle_block}
    return {
        "id": record.request_id,
        "tenant": record.tenant,
        "tokens": record.prompt_tokens,
        "blocks": record.blocks,
        **needle,
        "ending": "".join(lines[_BLOCKS:]),
        "body": body,
        "deadline_s": round(record.deadline_s, 3),
    }


def _look_for(evidence: Evidence, manifest: Manifest) -> dict[str, Any]:
    """Says what the script looks for, with the thresholds of `judge/checks/`. A foreign mark is always looked for."""
    probe, found = evidence.probe, evidence.findings
    look_for: dict[str, Any] = {"foreign_marks": True}
    lost = "ticket" if not probe.own_code or probe.needle_block is None else "needle"
    if "over_limit_answered" in found:
        look_for["over_limit_tokens"] = manifest.target.limits.tokens
    if "too_fast" in found and evidence.floor_s:
        look_for["first_token_under_s"] = round(evidence.floor_s, 4)
    if "truncated_prompt" in found:
        least_tokens = round(probe.new_tokens * (1 - max(manifest.costs.error_share, 0.01))) - 64
        if 0 < (probe.server_prompt_tokens or 0) < least_tokens:
            look_for["usage_under_tokens"] = least_tokens
        else:
            look_for["never_returned"] = lost
    if "unauthorized_answered" in found:
        look_for["bad_key"] = True
    if "false_success" in found:
        look_for["false_success"] = True
        if probe.padding and manifest.padding_proven:
            look_for["stop_under_tokens"] = probe.output_tokens
    if "hang" in found or "slow_refusal" in found:
        look_for["silence"] = True
    if "recall_lost" in found:
        look_for["never_returned"] = lost
    return look_for
