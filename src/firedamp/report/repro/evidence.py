"""Reads from a run folder what one request did wrong, and what went before it."""

import contextlib
import re
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from firedamp.judge.check import forbidding, in_order, plugin_checks
from firedamp.judge.checks.corrupt_output import CorruptOutput
from firedamp.judge.columns import Columns
from firedamp.judge.isolation import IsolationCheck
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record, to_record
from firedamp.record.summary import Finding, Summary
from firedamp.spec.errors import InputError

MAX_DONORS = 12
HEAVY_LOAD = 8  # other requests that were open during this one
_RECENT = 200  # earlier requests, among which the donors are chosen
_SUGGESTED = 8
# Findings against a request. Others, such as a small pool, name requests that were treated correctly.
_SCRIPTED_WARNINGS = frozenset({"false_success", "slow_refusal"})
_SCRIPTED = forbidding().difference(plugin_checks()) | _SCRIPTED_WARNINGS | {"hang", "recall_lost", CorruptOutput.name}
_STATISTICAL = frozenset({"cross_boundary_reuse", "objective_missed", "broken_tool_call", "episode_fault"}).union(
    *(check.next_steps for check in in_order() if issubclass(check, IsolationCheck))
)


class Evidence(NamedTuple):
    probe: Record
    findings: list[str]
    floor_s: float | None
    donors: list[Record]  # in the order in which they were sent
    overlapped: int
    longest_useful_tokens: int

    @property
    def undue_answer_s(self) -> float | None:
        """How long the answer took, if it was forbidden and its prompt longer than any that the target served."""
        is_undue = self.probe.prompt_tokens > self.longest_useful_tokens > 0 and forbidding() & set(self.findings)
        return round(self.probe.total_s or 0, 3) if is_undue and self.probe.answer_chars else None

    @property
    def needs_the_run(self) -> str | None:
        """Why a few requests in a row would not bring the conditions back, if they wouldn't."""
        probe = self.probe
        if probe.episode is not None:
            return "was part of an episode"
        if _STATISTICAL.issuperset(self.findings):
            return "is one of many requests that were compared"
        if probe.trial is not None or probe.image is not None:
            return "needed other requests, or an image, as an isolation experiment sends them"
        if probe.credential == "revoked":
            return "followed a change of access"
        if (
            {"over_limit_answered", "truncated_prompt"}.intersection(self.findings)
            or (probe.role == "audit" and not probe.arm and not probe.phase)
            or probe.prompt_tokens > self.longest_useful_tokens > 0
        ):
            return None  # its length explains it
        if probe.faults or self.overlapped >= HEAVY_LOAD:
            return f"overlapped {', '.join(probe.faults) or f'{self.overlapped:,} other requests'}"
        return "came back to text that earlier requests had cached" if probe.parts or probe.arm else None


def gather(folder: RunFolder, manifest: Manifest, request: str) -> Evidence:
    """Reads a request's evidence in two passes, a part at a time, since a long run's rows don't fit in memory."""
    digits = re.fullmatch(r"r?([0-9]{1,18})", request.strip().lower())
    listed = _listed(folder)
    row, flagged = None, list(listed)
    for rows in folder.rows():
        columns = Columns(rows, manifest)
        if digits and (found := rows.filter(columns["number"] == int(digits[1])).to_pylist()):
            row = found[0]
        if len(flagged) < _SUGGESTED:
            flagged += rows["request_id"].filter(columns.among("outcome", "forbidden"))[:_SUGGESTED].to_pylist()
    shown = ", ".join(list(dict.fromkeys(flagged))[:_SUGGESTED])
    hint = f"requests with findings: {shown}" if shown else "none of its requests has a finding"
    if row is None:
        raise InputError(f"{folder.path} holds no request {request!r}; {hint}")
    probe = to_record(row)
    # These two say that our floor or the stated limit was wrong, and nothing against the answer.
    excused = {"too_fast", "over_limit_answered"}.intersection(row["warnings"] or []) if probe.own_code else set()
    findings = [kind for kind in row["findings"] or [] if kind not in excused] or listed.get(probe.request_id, [])
    if not findings and probe.damage and any(CorruptOutput.name in kinds for kinds in listed.values()):
        findings = [CorruptOutput.name]  # a finding lists only some of its requests
    if not findings:
        raise InputError(f"{probe.request_id} was {row['outcome']}, with nothing to reproduce; {hint}")
    return Evidence(probe, findings, row["floor_s"], *_surroundings(folder, manifest, probe))


def is_reproducible(finding: Finding) -> bool:
    """Whether `repro` takes this finding's requests."""
    return finding.kind in (_SCRIPTED | _STATISTICAL if finding.severity == "fail" else _SCRIPTED_WARNINGS)


def _listed(folder: RunFolder) -> dict[str, list[str]]:
    """Each request's findings by the summary, which alone has those that span rows. A killed run has none."""
    listed: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, msgspec.DecodeError):
        findings = msgspec.json.decode(folder.summary.read_bytes(), type=Summary).findings
        for finding in sorted(findings, key=lambda finding: finding.severity != "fail"):
            for request in finding.requests if is_reproducible(finding) else ():
                listed.setdefault(request, []).append(finding.kind)
    return listed


def _surroundings(folder: RunFolder, manifest: Manifest, probe: Record) -> tuple[list[Record], int, int]:
    leaked = {mark.source_request for mark in probe.marks if mark.source_request and not mark.in_prompt}
    sources: list[Record] = []
    recent: list[Record] = []
    overlapped = longest_useful = 0
    for rows in folder.rows():
        columns = Columns(rows, manifest)
        others = (columns["number"] != probe.number) & columns.has("sent_at")
        began_s, ended_s = columns["sent_s"], columns["sent_s"] + columns["total_s"]
        overlapped += int((others & (began_s < probe.sent_s + (probe.total_s or 0)) & (ended_s > probe.sent_s)).sum())
        useful = columns.among("outcome", "useful")
        longest_useful = int(np.max(columns["prompt_tokens"][useful], initial=longest_useful))
        sources += _records(rows.filter(others & columns.among("request_id", *leaked)))
        sound = columns.answered & columns.among("outcome", "useful", "unproven") & columns.among("credential", "own")
        recent += _records(rows.filter(others & sound & (began_s <= probe.sent_s)).sort_by("sent_s")[-_RECENT:])
        recent = sorted(recent, key=lambda record: record.sent_s)[-_RECENT:]
    return _donors(probe, sources, recent), overlapped, longest_useful


def _records(rows: pa.Table) -> list[Record]:
    return list(map(to_record, rows.to_pylist()))


def _donors(probe: Record, sources: list[Record], recent: list[Record]) -> list[Record]:
    """The leak's own sources, then enough of other tenants' requests to refill the pool."""
    wanted_tokens = 2 * probe.prompt_tokens
    is_within_tenant = any(not mark.in_prompt and mark.source_tenant == probe.tenant for mark in probe.marks)
    foreign = [record for record in recent if is_within_tenant or record.tenant != probe.tenant] or recent
    # The latest first; but short ones last, since a dozen of those would leave the pool as it was.
    foreign.sort(key=lambda record: (-min(record.prompt_tokens, wanted_tokens // MAX_DONORS), -record.sent_s))
    # One place is kept for a request that is known to get an answer, which a source need not be.
    donors = {record.number: record for record in sources[: MAX_DONORS - 1]}
    for record in foreign:
        donors[record.number] = record
        if len(donors) == MAX_DONORS or sum(donor.prompt_tokens for donor in donors.values()) >= wanted_tokens:
            break
    return sorted(donors.values(), key=lambda record: record.sent_s)
