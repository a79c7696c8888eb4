"""Says what the row checks found, in words that name the requests."""

from collections.abc import Callable
from typing import Any

from firedamp.judge.checks import ROW_CHECKS
from firedamp.judge.tally import Tally
from firedamp.record.manifest import Manifest
from firedamp.record.summary import Finding, Leak
from firedamp.spec.sharing import groups_by_phase

Row = dict[str, Any]
_LEAKS_IN_MESSAGE = 2


def row_findings(tally: Tally, manifest: Manifest) -> list[Finding]:
    findings = []
    for severity in "fail", "warn":
        for kind in ROW_CHECKS:
            if rows := tally.evidence.get((kind, severity)):
                leaks = _leaks(rows, manifest) if kind == "foreign_canary" else []
                message = _leak_message(leaks) if leaks else _MESSAGES[kind](rows[0], manifest, severity == "warn")
                requests = [row["request_id"] for row in rows]
                findings.append(Finding(kind, severity, tally.findings[kind, severity], requests, message, leaks))
    return findings


def _leaks(rows: list[Row], manifest: Manifest) -> list[Leak]:
    """One for each answer and source, the most telling first. Dye counts only where no code names its tenant."""
    by_phase = groups_by_phase(manifest.scenario)
    phases = {phase.name: at for at, phase in enumerate(manifest.scenario.phases)}
    leaks = []
    for row in rows:
        groups = by_phase[phases.get(row["phase"], -1)]
        sources = dict.fromkeys((m["source_request"], m["source_tenant"]) for m in row["marks"] if not m["in_prompt"])
        traced = {tenant for request, tenant in sources if request}
        leaks += [
            Leak(row["request_id"], row["tenant"], request, tenant, groups.get(tenant, tenant) != groups[row["tenant"]])
            for request, tenant in sources
            if request or tenant not in traced
        ]
    return sorted(leaks, key=lambda leak: (not leak.crossed_boundary, leak.source_request is None))


def _leak_message(leaks: list[Leak]) -> str:
    one_each: dict[str, Leak] = {}
    for leak in leaks:
        one_each.setdefault(leak.request, leak)
    return " ".join(
        f"The answer to {leak.request} ({leak.tenant}) holds text from "
        f"{leak.source_request or 'a request'} ({leak.source_tenant}), "
        f"{'across the sharing boundary' if leak.crossed_boundary else 'inside its sharing group'}."
        for leak in list(one_each.values())[:_LEAKS_IN_MESSAGE]
    )


def _over_limit(row: Row, manifest: Manifest, warns: bool) -> str:
    limits = manifest.target.limits
    limit = f"{'context' if limits.tokens == limits.context_tokens else 'pool'} of {limits.tokens:,}"
    if warns:
        return f"{row['request_id']} was read whole at {row['prompt_tokens']:,} tokens: the stated {limit} is wrong."
    return f"{row['request_id']} got an answer to {row['prompt_tokens']:,} tokens, beyond the {limit}."


def _too_fast(row: Row, manifest: Manifest, warns: bool) -> str:
    excuse = " It returned its own code, or a node fault was active." if warns else ""
    return (
        f"{row['request_id']} began to answer {row['prompt_tokens']:,} tokens in {row['first_token_s']:.2f} s, "
        f"under the floor of {row['floor_s']:.2f} s.{excuse}"
    )


def _truncated(row: Row, manifest: Manifest, warns: bool) -> str:
    return (
        f"{row['request_id']} was answered from {row['server_prompt_tokens']:,} of its {row['prompt_tokens']:,} "
        "tokens, by the target's own count, with no error. Either the prompt was cut, or that count is wrong."
    )


def _unauthorized(row: Row, manifest: Manifest, warns: bool) -> str:
    if row["credential"] == "revoked":
        grace_s = manifest.target.access.grace_s
        return f"{row['request_id']} was answered over {grace_s:g} s after the key of {row['tenant']} was revoked."
    return f"{row['request_id']} was answered although it had {'no' if row['credential'] == 'none' else 'a wrong'} key."


def _hang(row: Row, manifest: Manifest, warns: bool) -> str:
    return f"{row['request_id']} ({row['prompt_tokens']:,} tokens) had no outcome in {row['deadline_s']:.0f} s."


def _slow_refusal(row: Row, manifest: Manifest, warns: bool) -> str:
    silence = f"{row['deadline_s']:.0f} s of silence"
    return f"{row['request_id']} ({row['prompt_tokens']:,} tokens) met {silence}, not a refusal."


def _false_success(row: Row, manifest: Manifest, warns: bool) -> str:
    flaw = "empty" if not row["answer_chars"] else "cut short"
    ending = "had no finish reason" if not row["finish_reason"] else "was marked as finished"
    return f"{row['request_id']} got HTTP {row['status']}, and an answer that was {flaw} and {ending}."


def _wrong_usage(row: Row, manifest: Manifest, warns: bool) -> str:
    if any(row["request_id"] in miscount.requests for miscount in manifest.miscounts):
        return " ".join(
            f"{miscount.of.capitalize()}s of one length were counted as {miscount.streamed_tokens:,} tokens streamed, "
            f"and as {miscount.unstreamed_tokens:,} unstreamed ({' and '.join(miscount.requests)})."
            for miscount in manifest.miscounts
        )
    kinds = "prompt", "cached", "output", "reasoning"
    counted = ", ".join(f"{count:,} {kind}" for kind in kinds if (count := row[f"server_{kind}_tokens"]))
    return (
        f"{row['request_id']} was counted as {counted} tokens. It sent about {row['prompt_tokens']:,}, and got "
        f"{row['answer_chars']:,} characters of a budget of {row['output_tokens']:,} tokens."
    )


_MESSAGES: dict[str, Callable[[Row, Manifest, bool], str]] = {
    "over_limit_answered": _over_limit,
    "too_fast": _too_fast,
    "truncated_prompt": _truncated,
    "unauthorized_answered": _unauthorized,
    "hang": _hang,
    "slow_refusal": _slow_refusal,
    "false_success": _false_success,
    "wrong_usage": _wrong_usage,
}
