"""From a tally to a verdict."""

from collections import Counter

import numpy as np
from msgspec.structs import replace

from firedamp.judge import faults
from firedamp.judge.audit import AuditJudge
from firedamp.judge.coverage import Coverage, band_name
from firedamp.judge.findings import row_findings
from firedamp.judge.next_steps import NEXT_STEPS
from firedamp.judge.recall import FALSE_ALARMS, recall_lost
from firedamp.judge.tally import Tally, value_of
from firedamp.record.journal import Entry
from firedamp.record.manifest import Manifest
from firedamp.record.rows import OUTCOMES
from firedamp.record.summary import Accuracy, Band, Finding, Summary, Throughput


def summarise(tally: Tally, manifest: Manifest, journal: list[Entry]) -> Summary:
    audit = AuditJudge(tally.probes, manifest) if manifest.audit else None
    findings = _findings(tally, manifest, journal, audit)
    coverage = Coverage(tally, manifest)
    fault_results = faults.fault_results(journal, tally)
    missing = [*coverage.missing_evidence(), *faults.missing_evidence(fault_results, manifest)]
    not_covered = [*coverage.not_covered(), *dict.fromkeys(gap for entry in journal for gap in entry.not_covered)]
    if audit:
        missing += audit.missing_evidence()
        not_covered += audit.not_covered()
    failed = any(finding.severity == "fail" for finding in findings)
    refusals: Counter[str] = Counter()
    for cell, count in tally.cells.items():
        if cell.outcome == "refused" and cell.cause:
            refusals[cell.cause] += count
    bands, outcomes = _bands(tally), tally.outcomes
    return Summary(
        verdict="fail" if failed else "inconclusive" if missing else "pass",
        complete=manifest.ended_at is not None and manifest.stopped is None,
        outcomes={name: outcomes[name] for name in OUTCOMES},
        findings=findings,
        missing_evidence=missing,
        not_covered=not_covered,
        not_undone=faults.not_undone(journal),
        refusals=dict(refusals.most_common()),
        useful_throughput=_throughput(tally, sum(band.outcomes.get("useful", 0) for band in bands)),
        bands=bands,
        faults=fault_results,
        edge=audit.result() if audit else None,
        prompt_tokens_sent=tally.sums["prompt_tokens_sent"],
        accuracy=_accuracy(tally, manifest),
        needles_asked=tally.sums["needles_asked"],
        needles_found=tally.sums["needles_found"],
        longest_useful_prompt_tokens=round(tally.highest.get("useful_prompt_tokens", 0)),
        url=manifest.target.url,
        model=manifest.target.model,
        scenario=manifest.scenario.name,
        plan=manifest.plan.name if manifest.plan else None,
        seed=manifest.seed,
        started_at=manifest.started_at,
        ended_at=manifest.ended_at,
    )


def _findings(tally: Tally, manifest: Manifest, journal: list[Entry], audit: AuditJudge | None) -> list[Finding]:
    """One of each kind and severity, failures first. An audit's own tests take half of the budget for false alarms."""
    found = [*row_findings(tally, manifest), *(audit.findings() if audit else ())]
    found += [*recall_lost(tally, FALSE_ALARMS / (2 if audit else 1)), *faults.no_recovery(journal)]
    first: dict[tuple[str, str], Finding] = {}
    for finding in sorted(found, key=lambda finding: finding.severity):
        first.setdefault((finding.kind, finding.severity), replace(finding, next_step=NEXT_STEPS[finding.kind]))
    return list(first.values())


def _bands(tally: Tally) -> list[Band]:
    outcomes: dict[int, Counter[str]] = {}
    answers: Counter[int] = Counter()
    for cell, count in tally.cells.items():
        if cell.role == "workload":
            outcomes.setdefault(cell.band, Counter())[cell.outcome] += count
            answers[cell.band] += count * cell.substantial
    return [
        Band(
            band_name(band),
            dict(outcomes[band]),
            _percentiles(tally, "first_token_s", band),
            _percentiles(tally, "total_s", band),
            answers[band],
            faults.leak_rate_under(answers[band], tally),
        )
        for band in sorted(outcomes)
    ]


def _percentiles(tally: Tally, measure: str, band: int) -> dict[str, float]:
    counts = {step: count for (name, at, step), count in tally.times.items() if (name, at) == (measure, band)}
    if not counts:
        return {}
    steps = np.percentile(list(counts), (50, 90, 99), weights=list(counts.values()), method="inverted_cdf")
    return {name: round(value_of(step - 0.5), 6) for name, step in zip(("p50", "p90", "p99"), steps, strict=True)}


def _throughput(tally: Tally, useful: int) -> Throughput:
    over_s = tally.highest.get("last_ended_s", 0) + tally.highest.get("minus_first_sent_s", 0)
    per_s = 1 / over_s if over_s > 0 else 0.0
    output = tally.sums["output_tokens_achieved"] * per_s if tally.sums["outputs_counted"] else None
    return Throughput(over_s, useful * per_s, tally.sums["useful_prompt_tokens"] * per_s, output)


def _accuracy(tally: Tally, manifest: Manifest) -> Accuracy:
    counted = tally.sums["outputs_counted"]
    return Accuracy(
        prompt_tokens_estimated=manifest.costs.estimated,
        worst_prompt_error=tally.highest.get("length_error"),
        mean_output_tokens_asked=tally.sums["output_tokens_asked"] / counted if counted else None,
        mean_output_tokens_achieved=tally.sums["output_tokens_achieved"] / counted if counted else None,
        worst_late_s=tally.highest.get("late_s", 0.0),
        rejected_fields=manifest.rejected_fields,
        reasoning_allowance=manifest.reasoning_allowance,
        replies_cut=tally.sums["replies_cut"],
    )
