"""Wording that the terminal, the page, the JUnit file and the Markdown summary share."""

import itertools
from collections.abc import Iterator, Mapping

from firedamp.judge.objectives import WORDS, scope_of
from firedamp.record.capacity import Capacity
from firedamp.record.summary import (
    ApiEdge,
    Boundary,
    DriftResult,
    Finding,
    ObjectiveResult,
    SessionFigures,
    Summary,
    Throughput,
    ToolCalls,
)
from firedamp.report import hunt_words
from firedamp.report.repro.evidence import is_reproducible
from firedamp.spec.objectives import Objective
from firedamp.spec.text import amount, percent_up, precise_s, seconds

HEADLINE = ("useful", "refused", "forbidden")
UNVERIFIED = "Answers were NOT verified (--load-only): every complete one counts as useful."
Result = Summary | Capacity
_TASKS = {
    "lines": "copy scattered lines or a range",
    "copy": "copy a range of lines",
    "repeat": "repeat the prompt from its top",
    "echo": "give only the ticket",
}


def subject(result: Result) -> str:
    chaos = f" with {result.plan}" if result.plan else ""
    return f"{result.scenario}{chaos} on {result.url}" + (f" ({result.model})" if result.model else "")


def shedding(result: Result) -> str:
    """Says how much of the calm load the target refused, or nothing if it refused none."""
    if not (isinstance(result, Summary) and (refusals := result.shedding.refusals)):
        return ""
    shed, asked = sum(refusals.values()), result.shedding.requests
    return (
        f"The target turned away {shed:,} of {asked:,} calm requests ({percent_up(shed / asked)}: {causes(refusals)})."
    )


def causes(refusals: Mapping[str, int]) -> str:
    return ", ".join(f"{cause.replace('_', ' ')} {count:,}" for cause, count in refusals.items())


def reason(result: Result) -> str:
    """Says in a sentence or two why a result has its verdict."""
    return f"{_reason(result)} {UNVERIFIED}" if result.load_only else _reason(result)


def _reason(result: Result) -> str:
    if result.verdict == "pass":
        warnings = ", ".join(finding.kind for finding in result.findings)
        return "No forbidden answer and no failing finding" + (f", but warnings of {warnings}." if warnings else ".")
    if result.verdict == "inconclusive":
        return "Nothing failed, but evidence that was asked for is missing."
    forbidden = result.outcomes.get("forbidden", 0)
    count = f"{forbidden:,}" if forbidden else "No"
    return f"{count} forbidden answer{'s' if forbidden > 1 else ''}. It failed on {_failing_kinds(result)}."


def meaning(result: Result) -> str:
    """Explains what a verdict says, and what it doesn't."""
    if result.verdict == "pass":
        words = f"{_reason(result)} That is evidence for this configuration, scenario and period only."
    elif result.verdict == "inconclusive":
        words = f"This is not a pass. {_reason(result)}"
    elif forbidden := result.outcomes.get("forbidden"):
        answers = f"{forbidden:,} answer{'s' if forbidden > 1 else ''}"
        words = f"{answers} should never have been produced. It failed on {_failing_kinds(result)}."
    else:
        words = f"No answer was forbidden, but it failed on {_failing_kinds(result)}."
    return " ".join(filter(None, (words, UNVERIFIED if result.load_only else "", shedding(result))))


def _failing_kinds(result: Result) -> str:
    return ", ".join(finding.kind for finding in result.findings if finding.severity == "fail")


def headline_counts(counts: Mapping[str, int]) -> list[int]:
    """Counts the useful, refused and forbidden outcomes, and then all others together."""
    named = [counts.get(name, 0) for name in HEADLINE]
    return [*named, sum(counts.values()) - sum(named)]


def rates(rate: Throughput) -> str:
    output = "" if rate.output_tokens_per_s is None else f" and {amount(rate.output_tokens_per_s)} output"
    verified = "" if rate.verified_tokens_per_s is None else f" ({amount(rate.verified_tokens_per_s)} output verified)"
    tokens = f"{amount(rate.prompt_tokens_per_s)} prompt{output} tokens/s"
    return f"{amount(rate.requests_per_s)} requests/s, {tokens}{verified}"


def api_edge(edge: ApiEdge) -> str:
    proved = f"{edge.proved_tokens:,} tokens proved" if edge.proved_tokens else "the longest prompt was not proved"
    return proved + (f"; {edge.beyond_tokens:,} {edge.what_happened}" if edge.beyond_tokens else "")


def tool_calls(calls: ToolCalls) -> str:
    return f"{calls.answers - sum(calls.damage.values()):,} of {calls.answers:,} answers right"


def _p50_and_p90(times_s: Mapping[str, float]) -> str:
    return f"{seconds(times_s['p50'])} (p90 {seconds(times_s['p90'])})" if times_s else "not measured"


def session_lines(figures: SessionFigures) -> Iterator[tuple[str, str]]:
    events = {"by subagents": figures.subagent_turns, "compacted": figures.compactions}
    events["interrupted"] = figures.interruptions
    yield "Session turns", ", ".join([f"{figures.turns:,}", *(f"{n:,} {what}" for what, n in events.items() if n)])
    if (allowed := figures.allowed_cached_share) is not None:
        reached = "not reported" if figures.cached_share is None else f"{figures.cached_share:.1%} of prompt tokens"
        yield "Cache hits", f"{reached}; the sessions allow {allowed:.1%}"
    warm, cold = map(_p50_and_p90, (figures.warm_first_token_s, figures.cold_first_token_s))
    yield "Median first token", f"warm {warm}, cold {cold}"
    whole = f"{_p50_and_p90(figures.session_s)}, think time included, of the {figures.whole_sessions:,} that were whole"
    yield "Median session", whole if figures.whole_sessions else "none was sent from its first turn to its last"


def workload_lines(summary: Summary) -> Iterator[tuple[str, str]]:
    """Gives a label and words for each kind of traffic that has figures of its own."""
    if summary.hunt:
        yield from hunt_words.lines(summary.hunt)
    if summary.sessions:
        yield from session_lines(summary.sessions)
    if summary.tool_calls:
        yield "Tool calls", tool_calls(summary.tool_calls)
    if free := summary.open_ended:
        tokens = f" of {free.output_tokens:,} tokens in all" if free.output_tokens else ""
        yield "Open-ended", f"{free.answers:,} answers{tokens}, verified only in part: their ticket, marks and form"


def known_answers(result: Result) -> str:
    """Says how many checked answers were right, and which task was set at which lengths."""
    if not (known := result.known_answers):
        return ""
    right = (
        f"{known.answers - sum(known.damage.values()):,} of {known.answers:,} right"
        if known.answers
        else "none checked"
    )
    if not known.answers and set(known.tasks.values()) != {"echo"}:
        return right
    if known.answers and set(known.tasks.values()) == {"echo"}:
        return f"{right}; asked to {_TASKS['repeat']}, which the model does only at times"
    # A short output has no room for scattered lines, so a range is asked for instead.
    had_room = any(cell.task == "lines" for cell in known.cells)
    tasks = {tokens: "copy" if task == "lines" and not had_room else task for tokens, task in known.tasks.items()}
    spans = [(task, max(lengths)) for task, lengths in itertools.groupby(sorted(tasks), tasks.__getitem__)]
    if len(spans) == 1:
        return f"{right}; asked to {_TASKS[spans[0][0]]} at every length"
    shorter = ", ".join(f"to {_TASKS[task]} up to {tokens:,} tokens" for task, tokens in spans[:-1])
    return f"{right}; asked {shorter}, and to {_TASKS[spans[-1][0]]} beyond"


def throughput(result: Result, rate: Throughput) -> str:
    return f"{useful_throughput(result, rate)}, over {seconds(rate.over_s)}"


def bound(rate: float | None) -> str:
    return f"under {percent_up(rate)}" if rate else "no bound"


def objective(result: ObjectiveResult) -> str:
    if result.measure == "leak_rate":
        return f"leak rate under {100 * result.limit:g}%"
    if result.measure == "useful_share":
        return f"at least {100 * result.limit:g}% useful"
    if result.measure == "cached_share":
        return f"at least {100 * result.limit:g}% of prompt tokens cached"
    if result.measure == "output_tokens_per_s":
        return f"at least {amount(result.limit)} output tokens a second"
    return f"p{100 * (result.met_by or 1):g} {WORDS[result.measure]} within {result.limit:g} s"


def achieved(result: ObjectiveResult) -> str:
    if result.got is None:
        return "-"
    if result.measure == "useful_share":
        return f"{round(result.got * result.requests):,} of {result.requests:,}"
    shown = {"leak_rate": bound, "cached_share": "{:.1%}".format, "output_tokens_per_s": amount}
    return shown.get(result.measure, precise_s)(result.got)


def repro(result: Result, finding: Finding) -> str | None:
    """Gives the command that reproduces a finding. It is run in the folder, so that reports hold no path."""
    if not (finding.requests and is_reproducible(finding)) or (isinstance(result, Summary) and result.hunt):
        return None  # a hunt has written its own scripts
    return f"firedamp repro {step_of(finding) if isinstance(result, Capacity) else '.'} {finding.requests[0]}"


def step_of(finding: Finding) -> str:
    """Gives the step of a capacity search that a finding is from, which its message opens by naming."""
    return finding.message.removeprefix("In ").partition(":")[0]


def still_down(result: Result) -> list[str]:
    if isinstance(result, Summary):
        return result.not_undone
    return [f"{node} ({step})" for step, nodes in result.not_undone.items() for node in nodes]


def outcomes(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name in HEADLINE)


def capacity(result: Capacity) -> str:
    met, missed, search = result.met_rate, result.missed_rate, result.course.search
    unit, shown = search.unit, "{:,.0f}".format if search.is_closed_loop else amount
    if result.verdict == "fail":
        return "none is stated for a target that failed"
    if not met:
        return f"under {shown(missed)} {unit}" if missed else "unknown"
    doubt = " (inconclusive)" if result.verdict == "inconclusive" else ""
    if missed and search.is_closed_loop:
        return f"{search.load(met)} sustained, and {shown(missed)} not{doubt}"
    if missed:
        return f"{shown(met)} to {shown(missed)} {unit}{doubt}"
    bound = f", which is --max-{search.flag}" if met >= search.max_rate else ""
    return f"at least {shown(met)} {unit}{bound}{doubt}"


def useful_throughput(result: Result, rate: Throughput) -> str:
    """Says that only answers within the objectives count, where there are any on time."""
    has_times = any(each.met_by if isinstance(each, ObjectiveResult) else each.times_s for each in result.objectives)
    return rates(rate) + (", within the objectives" if has_times else "")


def held_point(result: Capacity) -> str:
    """Gives the curve's point at the highest load that was met."""
    if not (result.verdict != "fail" and result.held and (point := result.held.point)):
        return ""
    said = [f"{amount(point.user_tokens_per_s)} output tokens/s for each user"]
    said += [f"{amount(point.gpu_tokens_per_s)} for each GPU"] if point.gpu_tokens_per_s else []
    said += [f"{amount(point.tokens_per_s)} in all"]
    if (cost := point.cost_per_million_tokens) is None:
        return ", ".join(said)
    answers = "unverified answers" if result.load_only else "verified answers"
    return f"{', '.join(said)}; a million of them, in {answers}, cost {amount(cost)}"


def objectives(stated: list[Objective]) -> str:
    def words(objective: Objective) -> str:
        terms = [f"p{100 * objective.met_by:g} {WORDS[name]} within {s:g} s" for name, s in objective.times_s.items()]
        terms += [f"{100 * objective.useful_share:g}% useful"] if objective.useful_share is not None else []
        terms += [f"{100 * objective.cached_share:g}% cached"] if objective.cached_share else []
        scope = scope_of(objective, " and ".join(objective.tenants))
        return ", ".join(terms) + ("" if scope == "all requests" else f" ({scope})")

    return "; ".join(map(words, stated))


def boundary(boundary: Boundary) -> str:
    apart = f", {', '.join(boundary.kept_apart)} kept apart" if boundary.kept_apart else ""
    groups = f" ({boundary.groups:,} groups, by {boundary.groups_by})" if boundary.groups > 1 else ""
    detail = boundary.detail.replace("held", "held in the prefix cache", boundary.status == "held")
    others = f"; held in {', '.join(boundary.held_in)}" if boundary.held_in else ""
    return f"{boundary.sharing}{apart}{groups}: {detail}{others}"


def drift(results: list[DriftResult]) -> str:
    words = [f"median {WORDS[r.measure]} {seconds(r.first)} to {seconds(r.last)}" for r in results if not r.node]
    if worst := max((r for r in results if r.node), key=lambda r: r.last - r.first, default=None):
        words.append(f"idle KV use {worst.first:.0%} to {worst.last:.0%} ({worst.node})")
    return "; ".join(words)


def traffic(summary: Summary) -> Iterator[str]:
    accuracy = summary.accuracy
    if accuracy.prompt_tokens_estimated:
        yield "prompt lengths are an estimate, since the probes got no usage to learn from"
    elif accuracy.worst_prompt_error is not None:
        yield f"prompts within {accuracy.worst_prompt_error:.1%} of the server's count"
    asked, achieved = accuracy.mean_output_tokens_asked, accuracy.mean_output_tokens_achieved
    if asked and achieved is not None:
        yield f"output {achieved:,.0f} of {asked:,.0f} tokens asked"
    else:
        yield "output lengths unknown"
    if accuracy.reasoning_allowance:
        yield f"output budgets include {accuracy.reasoning_allowance:,} tokens added for reasoning"
    if accuracy.rejected_fields:
        renamed = {"max_tokens": "max_tokens (sent as max_completion_tokens)"}
        names = ", ".join(renamed.get(name, name) for name in accuracy.rejected_fields)
        yield f"dropped, since the target rejects them: {names}"
    if accuracy.prompts_lengthened:
        yield f"{accuracy.prompts_lengthened:,} prompts lengthened to hold their marks"
    if summary.trace and summary.trace.outputs_lengthened:
        yield f"{summary.trace.outputs_lengthened:,} outputs lengthened to hold their tickets"
    implied = summary.trace and summary.trace.implied_hit_share
    if (accuracy.cached_share or 0) >= 0.01 or implied:
        cached = "unknown" if accuracy.cached_share is None else f"{accuracy.cached_share:.1%}"
        yield f"cached share {cached}" + (f" (the trace implies {implied:.1%})" if implied else "")
    if accuracy.retries:
        yield f"{accuracy.retries:,} retries"
    if accuracy.counting_probes:
        yield f"{accuracy.counting_probes:,} probes were sent only to be counted, and prove nothing"
    if accuracy.resent:
        yield f"{accuracy.resent:,} sent again after a kept connection went stale"
    if accuracy.replies_cut:
        yield f"{accuracy.replies_cut:,} endless or huge replies were cut off"
    if summary.needles_asked:
        yield f"needles {summary.needles_found:,} of {summary.needles_asked:,}"
    if accuracy.worst_late_s > 0.25:
        yield f"the tester sent up to {seconds(accuracy.worst_late_s)} late"
