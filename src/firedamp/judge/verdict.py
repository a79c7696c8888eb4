"""From a tally to a verdict."""

from collections import Counter

from msgspec.structs import replace

from firedamp.judge import parts
from firedamp.judge.check import NotCovered, Run, Section, absent, plugin_checks, with_next_step
from firedamp.judge.checks import faults
from firedamp.judge.checks.replicas import Replicas
from firedamp.judge.guard import guarded
from firedamp.judge.missing import REPORT_THE_BUG, REPORT_THE_BUG_OR_MEND_THE_PLUGIN, Missing
from firedamp.judge.objectives import leak_bound
from firedamp.judge.stats.buckets import band_name, percentiles_of
from firedamp.judge.tally import Tally
from firedamp.judge.totals import MAX_EVIDENCE
from firedamp.record.journal import Entry
from firedamp.record.manifest import Manifest
from firedamp.record.rows import OUTCOMES
from firedamp.record.summary import (
    Accuracy,
    Band,
    Boundary,
    Finding,
    OpenEnded,
    Shedding,
    Summary,
    Throughput,
    TraceResult,
    Verdict,
)

_CRASHED = "not tested, since its check crashed"


def verdict_of(findings: list[Finding], missing_evidence: list[str]) -> Verdict:
    failed = any(finding.severity == "fail" for finding in findings)
    return "fail" if failed else "inconclusive" if missing_evidence else "pass"


def summarise(tally: Tally, manifest: Manifest, journal: list[Entry]) -> Summary:
    """Each check is guarded, so one that crashes costs only its own result."""
    scenario, crashed = manifest.scenario, set(tally.crashed)
    run = tally.as_run(manifest, journal)
    findings, by_check, not_covered, sections = _results(tally, run, crashed)
    missing = [each for said in by_check.values() for each in said]
    missing += [
        Missing(f"The run had the check {name}, which is not loaded.", "Give --plugin.") for name in absent(manifest)
    ]
    boundary = Boundary(scenario.sharing, scenario.kept_apart, 0, manifest.target.groups_by, "untested", _CRASHED, [])
    throughput, phases, bands = Throughput(0.0, 0.0, 0.0, None), [], []
    with guarded("throughput", crashed):
        throughput, phases, bands = tally.phases.overall(scenario), tally.phases.results(scenario), _bands(tally)

    refusals: Counter[str] = Counter()
    for cell, count in tally.cells.items():
        if cell.outcome == "refused" and cell.cause:
            refusals[cell.cause] += count
    outcomes = tally.outcomes
    summary = Summary(
        verdict="inconclusive",  # until the parts are known
        complete=manifest.ended_at is not None and manifest.stopped is None,
        load_only=manifest.load_only,
        outcomes={name: outcomes[name] for name in OUTCOMES},
        findings=merged_findings(findings),
        missing_evidence=[],
        not_covered=not_covered,
        crashed_checks=[],
        gaps=manifest.gaps,
        not_undone=faults.not_undone(journal),
        refusals=dict(refusals.most_common()),
        shedding=Shedding(0, {}),
        useful_throughput=throughput,
        boundary=boundary,
        objectives=[],
        drift=[],
        phases=phases,
        trace=_trace(manifest),
        bands=bands,
        faults=[],
        edge=None,
        open_ended=OpenEnded(free, tally.sums["open_ended_tokens"]) if (free := tally.sums["open_ended"]) else None,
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
    summary = replace(summary, **sections)
    with guarded("parts", crashed):
        summary = replace(summary, findings=list(map(run.check(Replicas).placed, summary.findings)))
        summary = parts.with_parts(summary, run, by_check)
        missing += parts.lacking(summary.parts, manifest)
    advice = REPORT_THE_BUG_OR_MEND_THE_PLUGIN if plugin_checks() else REPORT_THE_BUG
    missing += [Missing(f"A check crashed: {check}.", advice) for check in sorted(crashed)]
    verdict = verdict_of(findings, reasons := list(map(str, missing)))
    summary = replace(summary, verdict=verdict, missing_evidence=reasons, crashed_checks=sorted(crashed))
    return without_disproved_bounds(summary)


def without_disproved_bounds(summary: Summary) -> Summary:
    """Withdraws every bound on the leak rate, if there was a forbidden answer."""
    if not summary.outcomes["forbidden"]:
        return summary
    return replace(
        summary,
        bands=[replace(band, leak_rate_under=None) for band in summary.bands],
        faults=[replace(fault, leak_rate_under=None) for fault in summary.faults],
        objectives=[
            replace(result, got=None, met=False) if result.measure == "leak_rate" else result
            for result in summary.objectives
        ],
    )


def _results(
    tally: Tally, run: Run, crashed: set[str]
) -> tuple[list[Finding], dict[str, list[Missing]], list[str], dict[str, object]]:
    """Gathers what every check says: findings, missing evidence, what was not covered, and sections of the summary."""
    findings, missing, not_covered, sections = [], dict[str, list[Missing]](), [], {}
    for name, check in tally.checks.items():
        if (needs := check.needs_in_words()) and name not in tally.covered:
            not_covered.append(f"the check {name} (no row has {needs})")
            continue
        with guarded(name, crashed):
            for said in check.result(run):
                match said:
                    case Finding():
                        findings.append(with_next_step(said, check))
                    case Missing():
                        missing.setdefault(name, []).append(said)
                    case NotCovered():
                        not_covered.append(str(said.what))
                    case Section() if check.is_built_in():
                        sections[said.field] = said.value
                    case _:
                        raise TypeError(f"its result holds a {type(said).__name__}")
            for finding in () if check.is_built_in() else check.so_far(run):  # so that a crash there is told too
                with_next_step(finding, check)
    return findings, missing, not_covered, sections


def merged_findings(found: list[Finding]) -> list[Finding]:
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
        merged[finding.kind, finding.severity] = finding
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
            leak_bound(answers[band]),
        )
        for band in sorted(outcomes)
    ]


def _percentiles(tally: Tally, measure: str, band: int) -> dict[str, float]:
    return percentiles_of({step: n for (name, at, step), n in tally.times.items() if (name, at) == (measure, band)})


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
        counting_probes=tally.sums["counting_probes"],
        resent=tally.sums["resent"],
        cached_share=(
            tally.sums["cached_tokens"] / max(1, tally.sums["cacheable_tokens"])
            if tally.sums["caches_counted"]
            else None
        ),
    )
