"""A run's result, on one screen."""

import itertools
import shlex
from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from firedamp.judge.objectives import WORDS
from firedamp.record.store import Location
from firedamp.record.summary import (
    Band,
    Boundary,
    DriftResult,
    EdgeResult,
    FaultResult,
    Finding,
    ObjectiveResult,
    Summary,
)
from firedamp.report.text import amount, console, percent_up, plain, seconds

OUTCOME_STYLES = {"useful": "green", "refused": "yellow", "forbidden": "bold red"}
_MOST_FAULT_ROWS = 8
_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def verdict_word(summary: Summary) -> Text:
    return Text(summary.verdict.upper(), _VERDICT_STYLES[summary.verdict])


def finding_line(finding: Finding) -> Text:
    style = "bold red" if finding.severity == "fail" else "yellow"
    return Text.assemble((f"{finding.severity} {finding.kind} x{finding.count:,}", style), ": ", plain(finding.message))


def outcomes_line(summary: Summary) -> Text:
    parts = []
    for name, count in summary.outcomes.items():
        if count or name in OUTCOME_STYLES:
            causes = ", ".join(f"{cause.replace('_', ' ')} {times:,}" for cause, times in summary.refusals.items())
            detail = f" ({causes})" if name == "refused" and causes else ""
            parts.append(Text(f"{count:,} {name}{detail}", OUTCOME_STYLES.get(name, "") if count else ""))
    return Text(", ").join(parts)


def show(summary: Summary, folder: Location) -> None:
    out = console()
    for part in _parts(summary, folder):
        out.print(part, soft_wrap=isinstance(part, Text) and not out.is_terminal)


def _labelled(label: str, words: str | Text, style: str = "bold") -> Text:
    return Text.assemble((f"{label}: ", style), plain(words) if isinstance(words, str) else words)


def _parts(summary: Summary, folder: Location) -> Iterator[RenderableType]:
    chaos = f" with {summary.plan}" if summary.plan else ""
    what = f"  {summary.scenario}{chaos} on {summary.url} ({summary.model}), seed {summary.seed}"
    yield Text.assemble(verdict_word(summary), plain(what))
    for finding in summary.findings:
        yield finding_line(finding)
        if summary.edge:
            yield Text(f"  Next: {finding.next_step}", "dim")
    yield from (_labelled("Missing", reason, "bold yellow") for reason in summary.missing_evidence)
    yield _labelled("All requests", outcomes_line(summary))
    yield from _edge(summary.edge, summary.prompt_tokens_sent) if summary.edge else _load(summary)
    yield _labelled("Boundary", boundary_in_words(summary.boundary))
    yield _labelled("Traffic", "; ".join(accuracy_in_words(summary)))
    if summary.not_covered:
        yield _labelled("Not covered", "; ".join(summary.not_covered))
    yield _labelled("Data", str(folder))
    for node in summary.not_undone:
        yield _labelled("STILL DOWN", node, "bold reverse red")
    if summary.not_undone:
        yield _labelled("To finish the undo", f"firedamp heal {shlex.quote(str(folder))}", "bold reverse red")


def _edge(edge: EdgeResult, sent_tokens: int) -> Iterator[RenderableType]:
    def tokens(count: int | None, otherwise: str) -> str:
        return f"{count:,} tokens" if count else otherwise

    yield _labelled("Advertised context", tokens(edge.context_tokens, "not stated"))
    needles = ", ".join(f"{depth} {found}" for depth, found in edge.needles.items())
    yield _labelled(
        "Longest prompt proved", tokens(edge.longest_proved_tokens, "none") + f" (needles: {needles})" * bool(needles)
    )
    fate = f"; {edge.shortest_failed_request} {edge.what_happened}" if edge.what_happened else ""
    yield _labelled("Shortest that failed", tokens(edge.shortest_failed_tokens, "none was found") + fate)
    if 0 < edge.miss_chance < 1:  # the repeats are skipped once a fault has shown
        chances = f"{edge.miss_chance**2:.1%}, or {edge.miss_chance:.1%} if it shows only streamed or only unstreamed"
        yield _labelled(f"Chance of missing one bad replica of {edge.replicas}", chances)
    yield from (_labelled("Advice", advice, "yellow") for advice in edge.advice)
    yield _labelled("Sent", f"{sent_tokens:,} prompt tokens")


def _load(summary: Summary) -> Iterator[RenderableType]:
    rate = summary.useful_throughput
    output = "" if rate.output_tokens_per_s is None else f" and {amount(rate.output_tokens_per_s)} output"
    yield _labelled(
        "Useful throughput",
        f"{amount(rate.requests_per_s)} requests/s, {amount(rate.prompt_tokens_per_s)} prompt{output} tokens/s, "
        f"over {seconds(rate.over_s)}",
    )
    for before, after in itertools.pairwise(summary.phases):
        if after.change:
            rates = (amount(phase.useful_throughput.requests_per_s) for phase in (before, after))
            yield Text(plain(f"  {' requests/s before, and '.join(rates)} after {after.change}"))
    if summary.objectives:
        yield _labelled("Objectives", _objectives(summary.objectives))
    if summary.drift:
        yield _labelled("Drift", drift_in_words(summary.drift))
    if summary.bands:
        yield _bands(summary.bands)
    if summary.faults:
        yield _faults(summary.faults)


def boundary_in_words(boundary: Boundary) -> str:
    apart = f", {', '.join(boundary.kept_apart)} kept apart" * bool(boundary.kept_apart)
    groups = f" ({boundary.groups:,} groups, by {boundary.groups_by})" * (boundary.groups > 1)
    return f"{boundary.sharing}{apart}{groups}: {boundary.detail}"


def _objectives(results: list[ObjectiveResult]) -> str:
    fates = Counter({True: "met", False: "missed", None: "without enough evidence"}[result.met] for result in results)
    return ", ".join(f"{count} {fate}" for fate, count in fates.items())


def drift_in_words(results: list[DriftResult]) -> str:
    words = [f"median {WORDS[r.measure]} {seconds(r.first)} to {seconds(r.last)}" for r in results if not r.node]
    if worst := max((r for r in results if r.node), key=lambda r: r.last - r.first, default=None):
        words.append(f"idle KV use {worst.first:.0%} to {worst.last:.0%} ({worst.node})")
    return "; ".join(words)


def _bound(rate: float | None) -> str:
    return "-" if rate is None else f"< {percent_up(rate)}"


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold", collapse_padding=True)
    table.add_column(first, no_wrap=True)
    for heading in others:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _bands(bands: list[Band]) -> Table:
    streamed = any(band.first_token_s for band in bands) or not any(band.total_s for band in bands)
    outcomes = *OUTCOME_STYLES, "unproven"
    table = _table("Workload", *outcomes, "TTFT p50" if streamed else "total p50", "p90", "p99", "leak rate")
    for band in bands:
        counts = [f"{band.outcomes.get(name, 0):,}" for name in outcomes]
        times = [
            seconds((band.first_token_s if streamed else band.total_s).get(name)) for name in ("p50", "p90", "p99")
        ]
        table.add_row(band.name, *counts, *times, _bound(band.leak_rate_under))
    return table


def _faults(faults: list[FaultResult]) -> Table:
    """Each cell is useful/refused/forbidden. Faults that repeat share a row, with their slowest recovery."""
    rows: dict[str, list[FaultResult]] = {}
    for fault in faults:
        rows.setdefault(fault.fault.rpartition("-")[0] if len(faults) > _MOST_FAULT_ROWS else fault.fault, []).append(
            fault
        )
    table = _table("useful/refused/forbidden", "before", "during", "after", "recovery", "effect")
    for name, group in rows.items():
        cells = [
            "/".join(str(sum(getattr(fault, when).get(outcome, 0) for fault in group)) for outcome in OUTCOME_STYLES)
            for when in ("before", "during", "after")
        ]
        recovery_s = max((fault.recovery_s for fault in group if fault.recovery_s is not None), default=None)
        effect = "proven" if all(fault.took_effect for fault in group) else "unproven"
        table.add_row(name if len(group) == 1 else f"{name} x{len(group)}", *cells, seconds(recovery_s), effect)
    return table


def accuracy_in_words(summary: Summary) -> Iterator[str]:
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
    if accuracy.replies_cut:
        yield f"{accuracy.replies_cut:,} endless or huge replies were cut off"
    if summary.needles_asked:
        yield f"needles {summary.needles_found:,} of {summary.needles_asked:,}"
    if accuracy.worst_late_s > 0.25:
        yield f"the tester sent up to {seconds(accuracy.worst_late_s)} late"
