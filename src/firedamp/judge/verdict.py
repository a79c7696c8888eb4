"""From a tally to a verdict."""

from collections import Counter

from msgspec.structs import replace

from firedamp.judge import drift, faults, objectives
from firedamp.judge.audit import AuditJudge
from firedamp.judge.boundary import BoundaryJudge
from firedamp.judge.coverage import Coverage
from firedamp.judge.findings import row_findings
from firedamp.judge.guard import guarded
from firedamp.judge.missing import REPORT_THE_BUG, Missing
from firedamp.judge.next_steps import NEXT_STEPS
from firedamp.judge.recall import FALSE_ALARMS, recall_lost
from firedamp.judge.stats.buckets import band_name, quantile
from firedamp.judge.tally import MAX_EVIDENCE, Tally
from firedamp.record.journal import Entry
from firedamp.record.manifest import Manifest
from firedamp.record.rows import OUTCOMES
from firedamp.record.summary import Accuracy, Band, Boundary, Finding, Summary, Throughput, TraceResult, Verdict

_CRASHED = "not tested, since its check crashed"


def verdict_of(findings: list[Finding], missing_evidence: list[str]) -> Verdict:
    failed = any(finding.severity == "fail" for finding in findings)
    return "fail" if failed else "inconclusive" if missing_evidence else "pass"


def summarise(tally: Tally, manifest: Manifest, journal: list[Entry]) -> Summary:
    """Each check is guarded, so one that crashes costs only its own result."""
    scenario, crashed = manifest.scenario, set(tally.crashed)
    findings: list[Finding] = []
    missing: list[Missing] = []
    not_covered: list[str] = []
    edge, throughput = None, Throughput(0.0, 0.0, 0.0, None)
    boundary = Boundary(scenario.sharing, scenario.kept_apart, 0, manifest.target.groups_by, "untested", _CRASHED, [])
    fault_results, objective_results, drift_results, phases, bands = [], [], [], [], []

    with guarded("the rows' findings", crashed):
        findings += row_findings(tally, manifest)
    with guarded("unproven answers", crashed):
        missing += tally.unproven.missing_evidence(manifest)
    with guarded("the audit", crashed):
        if manifest.audit:
            audit = AuditJudge(tally.probes, manifest)
            findings += audit.findings()
            missing += () if tally.unproven.hides_all_else(manifest) else audit.missing_evidence()
            not_covered += audit.not_covered()
            edge = audit.result()
    with guarded("recall", crashed):
        # An audit's own tests take half of the budget for false alarms.
        findings += recall_lost(tally, FALSE_ALARMS / (2 if manifest.audit else 1))
    with guarded("the reuse audit", crashed):
        reuse = BoundaryJudge(tally.trials, manifest)
        findings += reuse.findings()
        missing += reuse.missing_evidence()
        not_covered += reuse.not_covered()
        boundary = reuse.result()
    with guarded("faults", crashed):
        findings += faults.no_recovery(journal)
        fault_results = faults.fault_results(journal, tally)
        missing += faults.missing_evidence(fault_results, manifest) + faults.unproved_changes(tally, manifest)
        not_covered += dict.fromkeys(gap for entry in journal for gap in entry.not_covered)
    with guarded("errors", crashed):
        findings += tally.errors.findings(manifest)
        missing += tally.errors.missing_evidence(manifest)
    with guarded("objectives", crashed):
        findings += tally.objectives.findings(scenario)
        objective_results = tally.objectives.results(scenario, forbidden=bool(tally.outcomes["forbidden"]))
        missing += objectives.missing_evidence(objective_results)
    with guarded("drift", crashed):
        drift_results = tally.drift.results(manifest)
        findings += drift.findings(drift_results)
        missing += drift.missing_evidence(drift_results)
        not_covered += drift.not_covered(drift_results, manifest)
    with guarded("the tester's lag", crashed):
        missing += tally.lag.missing_evidence()
        not_covered += tally.lag.not_covered()
    with guarded("throughput", crashed):
        throughput, phases, bands = tally.phases.overall(scenario), tally.phases.results(scenario), _bands(tally)
    with guarded("coverage", crashed):
        coverage = Coverage(tally, manifest)
        missing[:0] = coverage.missing_evidence()
        not_covered[:0] = coverage.not_covered()
    missing += [Missing(f"A check crashed: {check}.", REPORT_THE_BUG) for check in sorted(crashed)]

    refusals: Counter[str] = Counter()
    for cell, count in tally.cells.items():
        if cell.outcome == "refused" and cell.cause:
            refusals[cell.cause] += count
    outcomes, reasons = tally.outcomes, list(map(str, missing))
    return Summary(
        verdict=verdict_of(findings, reasons),
        complete=manifest.ended_at is not None and manifest.stopped is None,
        outcomes={name: outcomes[name] for name in OUTCOMES},
        findings=_merged(findings),
        missing_evidence=reasons,
        not_covered=not_covered,
        gaps=manifest.gaps,
        not_undone=faults.not_undone(journal),
        refusals=dict(refusals.most_common()),
        shedding=tally.errors.shedding(),
        useful_throughput=throughput,
        boundary=boundary,
        objectives=objective_results,
        drift=drift_results,
        phases=phases,
        trace=_trace(manifest),
        bands=bands,
        faults=fault_results,
        edge=edge,
        prompt_tokens_sent=tally.sums["prompt_tokens_sent"],
        accuracy=_accuracy(tally, manifest),
        needles_asked=tally.sums["needles_asked"],
        needles_found=tally.sums["needles_found"],
        longest_useful_prompt_tokens=round(tally.highest.get("useful_prompt_tokens", 0)),
        url=manifest.target.shown_url,
        model=manifest.target.model,
        scenario=manifest.scenario.name,
        plan=manifest.plan.name if manifest.plan else None,
        seed=manifest.seed,
        started_at=manifest.started_at,
        ended_at=manifest.ended_at,
    )


def _merged(found: list[Finding]) -> list[Finding]:
    """One finding of each kind and severity, failures first, with the words and requests of all that were found."""
    merged: dict[tuple[str, str], Finding] = {}
    for finding in sorted(found, key=lambda finding: finding.severity):
        if known := merged.get((finding.kind, finding.severity)):
            requests = list(dict.fromkeys(known.requests + finding.requests))
            in_both = len(known.requests) + len(finding.requests) - len(requests)
            finding = replace(
                known,
                count=known.count + finding.count - in_both,
                requests=requests[:MAX_EVIDENCE],
                message=f"{known.message} {finding.message}",
            )
        merged[finding.kind, finding.severity] = replace(finding, next_step=NEXT_STEPS[finding.kind])
    return list(merged.values())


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
