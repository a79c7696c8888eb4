"""What the journal and the rows say of each fault."""

from collections import Counter
from typing import ClassVar

from firedamp.judge.check import Check, NotCovered, Result, Run, Section, register_check
from firedamp.judge.missing import Missing
from firedamp.judge.objectives import leak_bound
from firedamp.judge.totals import Totals
from firedamp.record.journal import Entry, outstanding
from firedamp.record.manifest import Manifest
from firedamp.record.summary import FaultResult, Finding


def fault_results(journal: list[Entry], totals: Totals) -> list[FaultResult]:
    steps: dict[str, dict[str, Entry]] = {}
    for entry in journal:
        steps.setdefault(entry.fault, {})[entry.event] = entry

    def calm(period: int | None) -> dict[str, int]:
        return {outcome: count for (at, outcome), count in totals.calm_periods.items() if at == period}

    results = []
    for fault, events in steps.items():
        if "skipped" in events or not events.keys() & {"planned", "injected"}:
            continue
        during: Counter[str] = Counter()
        answers = 0
        for (name, outcome, ordinary, substantial), count in totals.under_fault.items():
            if name == fault:
                during[outcome] += count * ordinary
                answers += count * substantial
        injecting, injected, recovered = (events.get(event) for event in ("injecting", "injected", "recovered"))
        period = injecting.calm_period if injecting else None
        results.append(
            FaultResult(
                fault,
                took_effect=bool(injected and injected.took_effect),
                detail=injected.detail if injected else "it was cut short" if injecting else "it was never injected",
                recovery_s=recovered.recovery_s if recovered else None,
                before=calm(period),
                during=dict(+during),
                after=calm(None if period is None else period + 1),
                substantial_answers=answers,
                leak_rate_under=leak_bound(answers),
            )
        )
    return results


def no_recovery(journal: list[Entry]) -> list[Finding]:
    if not (failures := [entry for entry in journal if entry.event == "not_recovered"]):
        return []
    message = f"After {' and '.join(entry.fault for entry in failures)}, {failures[0].detail}."
    return [Finding("no_recovery", "fail", len(failures), failures[0].requests, message)]


def not_undone(journal: list[Entry]) -> list[str]:
    errors = {(entry.fault, entry.node): entry.detail for entry in journal if entry.event == "undo_failed"}
    return [
        f"{undo.node}, after {fault}: {errors.get((fault, undo.node), 'the run ended before its undo')}"
        for fault, undo in outstanding(journal)
    ]


def missing_evidence(results: list[FaultResult], manifest: Manifest) -> list[Missing]:
    if manifest.plan and manifest.plays_episodes:  # a fault may well come when its episode has ended
        took_effect = any(result.took_effect for result in results)
        advice = "Check that the plan aims at the right nodes, or go on for longer."
        is_asked_for = bool(results or manifest.hunt)  # or else the plan only lets a wedged node be restarted
        return (
            []
            if took_effect or manifest.stopped or not is_asked_for
            else [Missing("No episode's fault took effect.", advice)]
        )
    if manifest.plan and not results:
        return [
            Missing("The fault journal is empty, so no fault is known to have taken effect.", "Run the plan again.")
        ]
    if manifest.stopped:  # which is reason enough, and explains those that were never reached
        return []
    advice = "Check that it aims at the right nodes, or make it larger or longer."
    return [
        Missing(f"The fault {result.fault} didn't take effect: {result.detail}.", advice)
        for result in results
        if not result.took_effect
    ]


def unproved_changes(totals: Totals, manifest: Manifest) -> list[Missing]:
    revoked = [phase.change.revoke for phase in manifest.scenario.phases if phase.change and phase.change.revoke]
    if manifest.stopped or totals.findings["unauthorized_answered", "fail"]:
        return []
    return [
        Missing(f"The key of {name} was never seen to be refused as revoked.", "Check what access.revoke does.")
        for name in revoked
        if name not in totals.locked_out
    ]


@register_check
class Faults(Check):
    name = "faults"
    order = 60
    next_steps: ClassVar = {
        "no_recovery": "Check each node with a long prompt, not its health route, and restart any that is stuck.",
    }

    def result(self, run: Run) -> Result:
        yield from no_recovery(run.journal)
        results = fault_results(run.journal, run.totals)
        yield Section("faults", results)
        yield from missing_evidence(results, run.manifest) + unproved_changes(run.totals, run.manifest)
        yield from map(NotCovered, dict.fromkeys(gap for entry in run.journal for gap in entry.not_covered))
