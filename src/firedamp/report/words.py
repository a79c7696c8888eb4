"""Wording that the page, the JUnit file and the Markdown summary share."""

from collections.abc import Mapping

from firedamp.judge.objectives import WORDS
from firedamp.record.capacity import Capacity
from firedamp.record.summary import Finding, ObjectiveResult, Summary, Throughput
from firedamp.report.capacity import capacity_in_words as capacity
from firedamp.report.capacity import outcomes_in_words as outcomes
from firedamp.report.repro_evidence import is_reproducible
from firedamp.report.terminal import boundary_in_words as boundary
from firedamp.report.text import amount, percent_up, seconds

__all__ = ["boundary", "capacity", "outcomes"]

Result = Summary | Capacity


def subject(result: Result) -> str:
    chaos = f" with {result.plan}" if result.plan else ""
    return f"{result.scenario}{chaos} on {result.url}" + (f" ({result.model})" if result.model else "")


def meaning(result: Result) -> str:
    """What the verdict says, and what it doesn't."""
    if result.verdict == "pass":
        warned = f", but warnings of {', '.join(finding.kind for finding in result.findings)}" * bool(result.findings)
        scope = "That is evidence for this configuration, scenario and period only."
        return f"No forbidden answer and no failing finding{warned}. {scope}"
    if result.verdict == "inconclusive":
        return "This is not a pass. Nothing failed, but evidence that was asked for is missing."
    kinds = ", ".join(finding.kind for finding in result.findings if finding.severity == "fail")
    if forbidden := result.outcomes.get("forbidden"):
        return f"{forbidden:,} answer{'s' * (forbidden > 1)} should never have been produced. It failed on {kinds}."
    return f"No answer was forbidden, but it failed on {kinds}."


def headline_counts(counts: Mapping[str, int]) -> list[int]:
    """Useful, refused, forbidden, and all others."""
    named = [counts.get(name, 0) for name in ("useful", "refused", "forbidden")]
    return [*named, sum(counts.values()) - sum(named)]


def throughput(rate: Throughput) -> str:
    output = "" if rate.output_tokens_per_s is None else f" and {amount(rate.output_tokens_per_s)} output"
    tokens = f"{amount(rate.prompt_tokens_per_s)} prompt{output} tokens/s"
    return f"{amount(rate.requests_per_s)} requests/s, {tokens}, over {seconds(rate.over_s)}"


def bound(rate: float | None) -> str:
    return f"under {percent_up(rate)}" if rate else "no bound"


def objective(result: ObjectiveResult) -> str:
    if result.measure == "leak_rate":
        return f"leak rate under {100 * result.limit:g}%"
    if result.measure == "useful_share":
        return f"at least {100 * result.limit:g}% useful"
    return f"p{100 * (result.met_by or 1):g} {WORDS[result.measure]} within {result.limit:g} s"


def achieved(result: ObjectiveResult) -> str:
    if result.got is None:
        return "-"
    if result.measure == "useful_share":
        return f"{round(result.got * result.requests):,} of {result.requests:,}"
    return bound(result.got) if result.measure == "leak_rate" else seconds(result.got)


def repro(result: Result, finding: Finding) -> str | None:
    """To be run in the folder, whose path a file that is passed around should not hold."""
    if not (finding.requests and is_reproducible(finding)):
        return None
    return f"firedamp repro {step_of(finding) if isinstance(result, Capacity) else '.'} {finding.requests[0]}"


def step_of(finding: Finding) -> str:
    """A search's finding opens by naming the step whose requests it lists."""
    return finding.message.removeprefix("In ").partition(":")[0]


def still_down(result: Result) -> list[str]:
    if isinstance(result, Summary):
        return result.not_undone
    return [f"{node} ({step})" for step, nodes in result.not_undone.items() for node in nodes]
