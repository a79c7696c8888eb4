"""Prints a run's result on one screen: the verdict and why, then the figures."""

import itertools
import shlex
from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from firedamp.record.store import Location
from firedamp.record.summary import (
    Band,
    EdgeResult,
    FaultResult,
    Finding,
    ObjectiveResult,
    Summary,
)
from firedamp.report import words
from firedamp.report.terminal.console import print_result, unbroken
from firedamp.spec.text import amount, percent_up, plain, seconds

OUTCOME_STYLES = {"useful": "green", "refused": "yellow", "forbidden": "bold red"}
_MOST_FAULT_ROWS = 8
VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def verdict_word(result: words.Result) -> Text:
    return Text(result.verdict.upper(), VERDICT_STYLES[result.verdict])


def headline(result: words.Result) -> Text:
    """Gives a result's first line: the verdict, and why."""
    return Text.assemble(verdict_word(result), plain(f"  {words.reason(result)}"))


def run_line(result: words.Result) -> Text:
    measured = (
        f", {seconds(result.useful_throughput.over_s)} measured"
        if isinstance(result, Summary) and not result.edge
        else ""
    )
    return labelled("Run", f"{words.subject(result)}, seed {result.seed}{measured}")


def data_line(folder: Location) -> Text:
    return unbroken(labelled("Data", str(folder)))


def undo_lines(nodes: list[str], folder: Location) -> Iterator[Text]:
    yield from (unbroken(labelled("STILL DOWN", node, "bold reverse red")) for node in nodes)
    if nodes:
        yield unbroken(labelled("To finish the undo", f"firedamp heal {shlex.quote(str(folder))}", "bold reverse red"))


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
    print_result(_parts(summary, folder))


def labelled(label: str, value: str | Text, style: str = "bold") -> Text:
    return Text.assemble((f"{plain(label)}: ", style), plain(value) if isinstance(value, str) else value)


def _parts(summary: Summary, folder: Location) -> Iterator[RenderableType]:
    yield headline(summary)
    if shed := words.shedding(summary):
        yield Text(shed, "yellow")
    for finding in summary.findings:
        yield finding_line(finding)
        if summary.edge:
            yield Text(f"  Next: {finding.next_step}", "dim")
    yield from (labelled("Missing", reason, "bold yellow") for reason in summary.missing_evidence)
    yield labelled("All requests", outcomes_line(summary))
    yield from _edge(summary.edge, summary.prompt_tokens_sent) if summary.edge else _load(summary)
    yield labelled("Boundary", words.boundary(summary.boundary))
    yield labelled("Traffic", "; ".join(words.traffic(summary)))
    if summary.not_covered:
        yield labelled("Not covered", "; ".join(summary.not_covered))
    yield run_line(summary)
    yield data_line(folder)
    yield from undo_lines(summary.not_undone, folder)


def _edge(edge: EdgeResult, sent_tokens: int) -> Iterator[RenderableType]:
    def tokens(count: int | None, otherwise: str) -> str:
        return f"{count:,} tokens" if count else otherwise

    yield labelled("Advertised context", tokens(edge.context_tokens, "not stated"))
    needles = ", ".join(f"{depth} {found}" for depth, found in edge.needles.items())
    proved = tokens(edge.longest_proved_tokens, "none")
    yield labelled("Longest prompt proved", f"{proved} (needles: {needles})" if needles else proved)
    what = f"; {edge.shortest_failed_request} {edge.what_happened}" if edge.what_happened else ""
    yield labelled("Shortest that failed", tokens(edge.shortest_failed_tokens, "none was found") + what)
    if 0 < edge.miss_chance < 1:  # the repeats are skipped once a fault has shown
        chances = f"{edge.miss_chance**2:.1%}, or {edge.miss_chance:.1%} if it shows only streamed or only unstreamed"
        yield labelled(f"Chance of missing one bad replica of {edge.replicas}", chances)
    yield from (labelled("Advice", advice, "yellow") for advice in edge.advice)
    yield labelled("Sent", f"{sent_tokens:,} prompt tokens")


def _load(summary: Summary) -> Iterator[RenderableType]:
    yield labelled("Useful throughput", words.rates(summary.useful_throughput))
    for before, after in itertools.pairwise(summary.phases):
        if after.change:
            rates = (amount(phase.useful_throughput.requests_per_s) for phase in (before, after))
            yield Text(plain(f"  {' requests/s before, and '.join(rates)} after {after.change}"))
    if summary.objectives:
        yield labelled("Objectives", _objectives(summary.objectives))
    if summary.drift:
        yield labelled("Drift", words.drift(summary.drift))
    if summary.bands:
        yield _bands(summary.bands)
    if summary.faults:
        yield _faults(summary.faults)


def _objectives(results: list[ObjectiveResult]) -> str:
    counts = Counter({True: "met", False: "missed", None: "without enough evidence"}[result.met] for result in results)
    return ", ".join(f"{count} {state}" for state, count in counts.items())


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
    """Tabulates outcomes before, during and after each fault. Repeats share a row, with their slowest recovery."""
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
