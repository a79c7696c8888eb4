"""From a tally to a verdict."""

from collections import Counter

from msgspec.structs import replace

from firedamp.judge import drift, faults, objectives
from firedamp.judge.audit import AuditJudge
from firedamp.judge.boundary import BoundaryJudge
from firedamp.judge.coverage import Coverage
from firedamp.judge.findings import row_findings
from firedamp.judge.next_steps import NEXT_STEPS
from firedamp.judge.recall import FALSE_ALARMS, recall_lost
from firedamp.judge.steps import band_name, quantile
from firedamp.judge.tally import Tally
from firedamp.record.journal import Entry
from firedamp.record.manifest import Manifest
from firedamp.record.rows import OUTCOMES
from firedamp.record.summary import Accuracy, Band, Finding, Summary, TraceResult, Verdict


def verdict_of(findings: list[Finding], missing_evidence: list[str]) -> Verdict:
    failed = any(finding.severity == "fail" for finding in findings)
    return "fail" if failed else "inconclusive" if missing_evidence else "pass"


def summarise(tally: Tally, manifest: Manifest, journal: list[Entry]) -> Summary:
    audit = AuditJudge(tally.probes, manifest) if manifest.audit else None
    scenario, boundary = manifest.scenario, BoundaryJudge(tally.trials, manifest)
    objective_results = tally.objectives.results(scenario, forbidden=bool(tally.outcomes["forbidden"]))
    drift_results = tally.drift.results(manifest)
    findings = _one_each(
        [
            *row_findings(tally, manifest),
            *(audit.findings() if audit else ()),
            # An audit's own tests take half of the budget for false alarms.
            *recall_lost(tally, FALSE_ALARMS / (2 if audit else 1)),
            *boundary.findings(),
            *faults.no_recovery(journal),
            *tally.objectives.findings(scenario),
            *drift.findings(drift_results),
        ]
    )
    coverage = Coverage(tally, manifest)
    fault_results = faults.fault_results(journal, tally)
    missing = [*coverage.missing_evidence(), *faults.missing_evidence(fault_results, manifest)]
    not_covered = [*coverage.not_covered(), *dict.fromkeys(gap for entry in journal for gap in entry.not_covered)]
    missing += [*boundary.missing_evidence(), *objectives.missing_evidence(objective_results)]
    missing += faults.unproved_changes(tally, manifest)
    missing += [*drift.missing_evidence(drift_results), *tally.lag.missing_evidence()]
    not_covered += tally.lag.not_covered()
    not_covered += [*boundary.not_covered(), *drift.not_covered(drift_results, manifest)]
    if audit:
        missing += audit.missing_evidence()
        not_covered += audit.not_covered()
    refusals: Counter[str] = Counter()
    for cell, count in tally.cells.items():
        if cell.outcome == "refused" and cell.cause:
            refusals[cell.cause] += count
    bands, outcomes = _bands(tally), tally.outcomes
    return Summary(
        verdict=verdict_of(findings, missing),
        complete=manifest.ended_at is not None and manifest.stopped is None,
        outcomes={name: outcomes[name] for name in OUTCOMES},
        findings=findings,
        missing_evidence=missing,
        not_covered=not_covered,
        gaps=manifest.gaps,
        not_undone=faults.not_undone(journal),
        refusals=dict(refusals.most_common()),
        useful_throughput=tally.phases.overall(scenario),
        boundary=boundary.result(),
        objectives=objective_results,
        drift=drift_results,
        phases=tally.phases.results(scenario),
        trace=_trace(manifest),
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


def _one_each(found: list[Finding]) -> list[Finding]:
    """One of each kind and severity, failures first."""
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
            _percentiles(tally, "first_token", band),
            _percentiles(tally, "total", band),
            answers[band],
            faults.leak_rate_under(answers[band], tally),
        )
        for band in sorted(outcomes)
    ]


def _percentiles(tally: Tally, measure: str, band: int) -> dict[str, float]:
    by_step = {step: count for (name, at, step), count in tally.times.items() if (name, at) == (measure, band)}
    return {f"p{percent}": quantile(by_step, percent / 100) for percent in (50, 90, 99) if by_step}


def _trace(manifest: Manifest) -> TraceResult | None:
    facts, stated = manifest.trace, manifest.scenario.trace
    if not (facts and stated):
        return None
    return TraceResult(facts.rows, stated.speed, facts.outputs_lengthened, facts.implied_hit_share)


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
        prompts_lengthened=tally.sums["lengthened"],
        retries=tally.sums["retries"],
        cached_share=(
            tally.sums["cached_tokens"] / max(1, tally.sums["cacheable_tokens"])
            if tally.sums["caches_counted"]
            else None
        ),
    )
