"""Gives a capacity search its interval and its verdict, from the results of its steps."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from firedamp.judge.capacity.search import bracket, is_settled, standing
from firedamp.judge.capacity.step_result import NO_CODES, StepResult
from firedamp.judge.checks import errors
from firedamp.judge.missing import REPORT_THE_BUG, Missing
from firedamp.judge.verdict import verdict_of
from firedamp.record.capacity import Capacity, SearchHistory, Step
from firedamp.record.rows import OUTCOMES
from firedamp.record.summary import Finding, KnownAnswers

LEAST_OUTPUT_SHARE = 0.9
LEAST_REQUESTS = 30
_LONGER = "Give a longer --duration."
_LEAST_LATENCIES = 3  # a step and its warm-up must last this many times as long as an answer


def conclude(results: Sequence[StepResult], history: SearchHistory) -> Capacity:
    first, curve = results[0], [result.step for result in results]
    met, beyond = bracket(curve)
    held = next((result for result in results if result.step is met), None)
    missing = list(map(str, _missing_evidence(results, held, history)))
    if not met and not history.stopped:  # no load was light enough to explain the last step's errors
        last = results[-1]
        results = [*results[:-1], last._replace(findings=last.findings + errors.failures(last.summary.findings))]
    findings = _findings(results)
    outcomes = sum((Counter(result.summary.outcomes) for result in results), Counter[str]())
    # Only the first step audits the boundary, and under a fault no step is meant to be calm.
    irrelevant = ("cache reuse", "calm prompts") if first.manifest.plan else ("cache reuse",)
    gaps = [gap for gap in (held or first).summary.not_covered if not gap.startswith(irrelevant)]
    gaps += [gap for gap in first.summary.not_covered if gap.startswith("cache reuse")]
    if (known := _known_answers(results)) and known.answers:
        gaps.append("free writing (copied lines flatter speculative decoding, so for that set `answers: free`)")
    verdict = verdict_of(findings, missing)
    return Capacity(
        verdict=verdict,
        complete=history.stopped is None,
        met_rate=met.rate if met else None,
        missed_rate=min((step.rate for step in standing(curve) if step.fate in ("missed", "failed")), default=None),
        sessions_sustained=round(met.rate) if met and met.sessions and verdict != "fail" else None,
        gave_way=beyond.causes if beyond else [],
        tester_limited=bool(beyond and beyond.fate == "tester"),
        curve=curve,
        objectives=first.manifest.scenario.objectives,
        boundary=first.summary.boundary,
        outcomes={name: outcomes[name] for name in OUTCOMES},
        known_answers=known,
        findings=findings,
        missing_evidence=missing,
        not_covered=[*gaps, *history.left_out],
        not_undone={r.step.folder: r.summary.not_undone for r in results if r.summary.not_undone},
        url=first.summary.url,
        model=first.summary.model,
        scenario=first.summary.scenario,
        plan=first.summary.plan,
        seed=first.summary.seed,
        load_only=first.summary.load_only,
        course=history,
    )


def _known_answers(results: Sequence[StepResult]) -> KnownAnswers | None:
    if not (steps := [known for result in results if (known := result.summary.known_answers)]):
        return None
    damage = sum((Counter(step.damage) for step in steps), Counter[str]())
    cells = [cell for step in steps for cell in step.cells]
    return KnownAnswers(steps[0].tasks, sum(step.answers for step in steps), dict(damage.most_common()), cells, [])


def _findings(results: Sequence[StepResult]) -> list[Finding]:
    """Merges the steps' findings into one of each kind and severity, in the words of the first step that had it."""
    merged: dict[tuple[str, str], Finding] = {}
    for result in results:
        for found in result.findings:
            named = replace(found, message=f"In {result.step.folder}: {found.message}", count=0)
            known = merged.get((found.severity, found.kind), named)
            merged[found.severity, found.kind] = replace(known, count=known.count + found.count)
    return [merged[key] for key in sorted(merged)]


def _missing_evidence(
    results: Sequence[StepResult], held: StepResult | None, history: SearchHistory
) -> Iterator[Missing | str]:
    curve = [result.step for result in results]
    last, (met, beyond) = curve[-1], bracket(curve)
    if history.search.draws_curve and met and not met.point:
        yield Missing(
            "The curve has no point at the highest load that was met.", "It takes streamed answers, with `usage`."
        )
    if history.stopped:
        yield Missing(f"The search was cut short: {history.stopped}.", "Once that is mended, run it again.")
    elif last.fate == "unclear":
        has_no_codes = last.causes[0].kind == NO_CODES
        advice = "Test a real model, or give --load-only." if has_no_codes else f"See the report of {last.folder}."
        yield Missing(f"The step at {last.load} shows nothing: {last.causes[0].detail}.", advice)
    elif last.fate == "failed":
        return
    elif not met:
        cause = f"No {history.search.flag} was met, down to {min(curve, key=lambda step: step.rate).load}."
        yield Missing(cause, "Check that the objectives can be met by one request alone, or give a longer --duration.")
    elif not is_settled(curve, history.search):
        cause = f"The search reached --max-steps, which is {len(curve)}, before it had closed in."
        yield Missing(cause, f"Raise that, or start nearer with --{history.search.flag}.")
    if beyond and beyond.fate == "tester":
        yield Missing(
            f"The limit at {beyond.load} was the tester's own, so the target may hold more.",
            "Give it more --workers or a larger Ray cluster.",
        )
    for result in results:
        for check in result.summary.crashed_checks if result is not held else ():  # those of `held` follow below
            yield Missing(f"A check crashed in {result.step.folder}: {check}.", REPORT_THE_BUG)
        # Rows that are gone may have held a forbidden answer.
        if not result.summary.complete and result.step is not last:
            yield Missing(f"The record of {result.step.folder} is not whole.", "Restore its files, or search again.")
    if any(audit.result == "suspect" for audit in results[0].summary.boundary.audits):
        yield Missing(f"The sharing boundary is {results[0].summary.boundary.detail}.", "Test each replica alone.")
    if held:
        yield from held.summary.missing_evidence
        yield from _weak_evidence(held.step, held.manifest.scenario.duration_s or 0.0)


def _weak_evidence(step: Step, lasted_s: float) -> Iterator[Missing]:
    if step.output_share is None:
        yield Missing(
            "The target counts no output tokens, so answers may have been shorter than asked, and cheaper.",
            "Have the gateway pass `usage` on.",
        )
    elif step.output_share < LEAST_OUTPUT_SHARE:
        yield Missing(
            f"Outputs were {1 - step.output_share:.0%} shorter than asked, which flatters the figure.",
            "Have the gateway pass ignore_eos or min_tokens on, or ask for shorter outputs.",
        )
    if (requests := sum(step.outcomes.values())) < LEAST_REQUESTS:
        yield Missing(f"The figure rests on {requests} requests, and needs {LEAST_REQUESTS}.", _LONGER)
    if _LEAST_LATENCIES * (total_s := step.total_s.get("p50", 0.0)) > lasted_s:
        yield Missing(f"Answers took {total_s:.3g} s, too long for the load to settle in a step.", _LONGER)
