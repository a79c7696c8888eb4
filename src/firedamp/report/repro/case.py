"""The data that a repro script holds: the parts of each prompt, each body around it, and what to look for."""

import hashlib
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec.structs import replace

from firedamp.drive.bodies import Bodies
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Recipe, Record
from firedamp.report.repro.evidence import Evidence
from firedamp.report.repro.variables import body_variables, with_variables
from firedamp.spec.extras import merged_headers, variables_in
from firedamp.spec.keys import deal
from firedamp.spec.scenario import Tenant
from firedamp.spec.sharing import groups_by_phase
from firedamp.spec.stored_form import holds_hidden
from firedamp.traffic import costs, tasks
from firedamp.traffic.dye import TICKET_WORD
from firedamp.traffic.lines import ADDRESS, BLOCK_LINES

_BLOCKS = 3  # of each tenant's, which the script repeats; all cost the same
_ATTEMPTS = 3
_ATTEMPTS_A_REPLICA = 3  # random routing then misses one bad replica under 5% of the time


class _Pieces(NamedTuple):
    body: dict[str, Any]
    opening: str
    needle: str | None
    blocks: list[str]
    ending: str


def case_of(evidence: Evidence, manifest: Manifest) -> dict[str, Any]:
    """The case for one finding, from a manifest as it is stored."""
    manifest = with_stand_in_salts(manifest)
    probe, bodies, audit = _flat(evidence.probe, manifest), Bodies(manifest), manifest.audit
    # With no donor, a short request must show that the target serves at all.
    donors = evidence.donors or [replace(probe, request_id="control", blocks=1, prompt_tokens=256, credential="own")]
    donors = [replace(_flat(donor, manifest), pad_words=0, needle_block=None) for donor in donors]
    named = {probe.tenant, *(donor.tenant for donor in donors), *(mark.source_tenant for mark in probe.marks)}
    case = target_of(manifest, named, evidence.probe, ", ".join(evidence.findings))
    for name, tenant in case["tenants"].items():
        tenant["dye"] = " ".join(bodies.canaries.dye[name])
        tenant["ticket_word"] = bodies.canaries.dye[name][TICKET_WORD] if manifest.generator > 1 else ""
        tenant["blocks"] = _pieces(bodies, replace(probe, tenant=name, needle_block=None), manifest).blocks
    requests = [_request(bodies, donor, manifest) for donor in donors]
    parts = [{name: request[name] for name in ("ending", "body", "path")} for request in requests]
    usual = max(parts, key=parts.count)
    return case | {
        "attempts": max(audit.repeats, _ATTEMPTS_A_REPLICA * audit.replicas) if audit else _ATTEMPTS,
        "look_for": _look_for(evidence, manifest),
        "undue_answer_s": evidence.undue_answer_s,
        "opening": _pieces(bodies, probe, manifest).opening,
        "probe": _request(bodies, probe, manifest) | {"key": probe.credential},
        "usual_donor": usual,  # what a donor has, unless it says otherwise
        "donors": [
            {name: value for name, value in each.items() if (name, value) not in usual.items()} for each in requests
        ],
    }


def target_of(manifest: Manifest, named: Collection[str], like: Recipe, finding: str) -> dict[str, Any]:
    """The part of a case that says where requests go, and how these tenants are admitted with one `like` this."""
    target, bodies = manifest.target, Bodies(manifest)
    variables, groups = _key_variables(manifest), groups_by_phase(manifest.scenario)[-1]
    tenants: dict[str, dict[str, Any]] = {
        tenant.name: {
            "key_env": variables[tenant.name],
            "headers": bodies.headers(
                replace(like, group=groups[tenant.name]),
                merged_headers(with_variables(target.headers), with_variables(tenant.headers, number)),
            ),
            "body_env": body_variables({name: value for name, value in target.body.items() if name not in tenant.body})
            | body_variables(tenant.body, number),
        }
        for number, tenant in enumerate(manifest.scenario.tenants, 1)
        if tenant.name in named
    }
    return {
        "finding": finding,
        "seen": f"{manifest.started_at:%Y-%m-%d}, by Firedamp {manifest.firedamp}",
        "url": None if holds_hidden(target.url) else target.url,
        "hidden": _hidden_variables(tenants, manifest),
        "ca_pem": target.ca_pem,
        "tenants": tenants,
    }


def body_of(bodies: Bodies, record: Recipe) -> dict[str, Any]:
    """A request's body, from the code that sent it."""
    body: dict[str, Any] = json.loads(b"".join(map(bytes, bodies.build(record).chunks)))
    if "cache_salt" in body:  # the run's own salts are secrets too, in vLLM's eyes
        body["cache_salt"] = hashlib.blake2b(repr(body["cache_salt"]).encode(), digest_size=16).hexdigest()
    return body


def with_stand_in_salts(manifest: Manifest) -> Manifest:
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
    """Recasts a request as one equally long document of its tenant's, with no task. The script can send no other."""
    manifest = manifest.of_model(record.model)
    cost, has_task = manifest.costs.of(record.tenant), bool(record.lines)
    added = costs.of_parts(manifest.costs, record.parts, record.tools) + tasks.question_tokens(manifest.costs, record)
    if added or manifest.corpus:
        blocks, rest = divmod(max(0, record.blocks * cost.block + record.pad_words * cost.pad_word + added), cost.block)
        needle_block = record.needle_block and min(record.needle_block, int(blocks))
        record = replace(record, blocks=int(blocks), pad_words=round(rest / cost.pad_word), needle_block=needle_block)
    ask, endpoint = "echo" if has_task else record.ask, None if record.arm else record.endpoint
    return replace(
        record,
        ask=ask,
        lines=[],
        asked_in=None,
        parts=[],
        tools=False,
        author=None,
        endpoint=endpoint,
        image=None,
        twin=None,
    )


def _key_variables(manifest: Manifest) -> dict[str, str]:
    """Names each tenant's key. A key file or command stays on this machine, so API_KEY stands in for it."""
    tenants, variables = manifest.scenario.tenants, manifest.target.api_key_env
    dealt = manifest.dealt_keys or deal(tenants, manifest.target.key_count)
    named = {tenant: variables[at] for tenant, at in dealt.items() if at < len(variables)}
    return {tenant.name: tenant.api_key_env or named.get(tenant.name, "API_KEY") for tenant in tenants}


def _pieces(bodies: Bodies, record: Record, manifest: Manifest) -> _Pieces:
    """Cuts up a request's prompt, made with few blocks, and leaves a blank for each code and address."""
    short = replace(record, blocks=_BLOCKS, needle_block=None if record.needle_block is None else 0)
    body = body_of(bodies, short)
    holder, name = (body, "prompt") if "prompt" in body else ((body.get("messages") or body["input"])[-1], "content")
    prompt, holder[name] = holder[name], "<prompt>"
    for kind, code in bodies.canaries.planted(short).items():
        prompt = prompt.replace(code, f"<{kind}>")
    opening, *lines = re.sub(rf"(?m)^{ADDRESS.pattern}:", "<address>:", prompt).splitlines(keepends=True)
    needle = None if record.needle_block is None else lines.pop(0)
    size = 1 if manifest.generator == 1 else BLOCK_LINES
    blocks = ["".join(lines[at * size : (at + 1) * size]) for at in range(_BLOCKS)]
    return _Pieces(body, opening, needle, blocks, "".join(lines[_BLOCKS * size :]))


def _request(bodies: Bodies, record: Record, manifest: Manifest) -> dict[str, Any]:
    pieces = _pieces(bodies, record, manifest)
    needle = {"needle": pieces.needle, "needle_before_block": record.needle_block} if pieces.needle else {}
    return {
        "id": record.request_id,
        "tenant": record.tenant,
        "tokens": record.prompt_tokens,
        "blocks": record.blocks,
        **needle,
        "ending": pieces.ending,
        "path": bodies.dialect(record).path,
        "body": pieces.body,
        "deadline_s": round(record.deadline_s, 3),
    }


def _look_for(evidence: Evidence, manifest: Manifest) -> dict[str, Any]:
    """Says what the script looks for, with the thresholds of `judge/checks/`. A foreign mark is always looked for."""
    probe, found, manifest = evidence.probe, evidence.findings, manifest.of_model(evidence.probe.model)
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
        if probe.padding and manifest.api(probe.endpoint).padding_proven:
            look_for["stop_under_tokens"] = probe.output_tokens
    if "hang" in found or "slow_refusal" in found:
        look_for["silence"] = True
    if "recall_lost" in found:
        look_for["never_returned"] = lost
    return look_for
