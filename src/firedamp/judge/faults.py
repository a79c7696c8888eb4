"""What the journal and the rows say of each fault."""

from collections import Counter

from firedamp.judge.tally import Tally
from firedamp.record.journal import Entry
from firedamp.record.summary import FaultResult


def leak_rate_under(answers: int, tally: Tally) -> float | None:
    """The rule of three: no leak in n independent answers means a rate of visible leaks under 3/n, at 95%."""
    return 3 / answers if answers > 3 and not tally.outcomes["forbidden"] else None


def fault_results(journal: list[Entry], tally: Tally) -> list[FaultResult]:
    steps: dict[str, dict[str, Entry]] = {}
    for entry in journal:
        steps.setdefault(entry.fault, {})[entry.event] = entry
    results = []
    for fault, events in steps.items():
        during: Counter[str] = Counter()
        answers = 0
        for (name, outcome, substantial), count in tally.under_fault.items():
            if name == fault:
                during[outcome] += count
                answers += count * substantial
        injected, undone, recovered = (events.get(event) for event in ("injected", "undone", "recovered"))
        results.append(
            FaultResult(
                fault,
                took_effect=bool(injected and injected.took_effect),
                detail=injected.detail if injected else "it was never injected",
                recovery_s=recovered.at_s - undone.at_s if recovered and undone else None,
                during=dict(during),
                substantial_answers=answers,
                leak_rate_under=leak_rate_under(answers, tally),
            )
        )
    return results


def missing_evidence(journal: list[Entry], results: list[FaultResult]) -> list[str]:
    missing = [f"The fault {r.fault} didn't take effect: {r.detail}." for r in results if not r.took_effect]
    problems = {"undo_failed": "could not be undone", "not_recovered": "was not recovered from"}
    return missing + [f"The fault {e.fault} {problems[e.event]}: {e.detail}." for e in journal if e.event in problems]
