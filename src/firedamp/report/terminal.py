"""A run's result, on one screen."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from firedamp.record.summary import Band, FaultResult, Finding, Summary
from firedamp.report.text import amount, console, plain, seconds

OUTCOME_STYLES = {"useful": "green", "refused": "yellow", "forbidden": "bold red"}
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


def show(summary: Summary, folder: Path) -> None:
    out = console()
    for part in _parts(summary, folder):
        out.print(part, soft_wrap=isinstance(part, Text) and not out.is_terminal)


def _labelled(label: str, words: str | Text, style: str = "bold") -> Text:
    return Text.assemble((f"{label}: ", style), plain(words) if isinstance(words, str) else words)


def _parts(summary: Summary, folder: Path) -> Iterator[RenderableType]:
    chaos = f" with {summary.plan}" if summary.plan else ""
    what = f"  {summary.scenario}{chaos} on {summary.url} ({summary.model}), seed {summary.seed}"
    yield Text.assemble(verdict_word(summary), plain(what))
    yield from map(finding_line, summary.findings)
    yield from (_labelled("Missing", reason, "bold yellow") for reason in summary.missing_evidence)
    yield _labelled("Outcomes", outcomes_line(summary))
    rate = summary.useful_throughput
    output = "" if rate.output_tokens_per_s is None else f" and {amount(rate.output_tokens_per_s)} output"
    yield _labelled(
        "Useful throughput",
        f"{amount(rate.requests_per_s)} requests/s, {amount(rate.prompt_tokens_per_s)} prompt{output} tokens/s, "
        f"over {seconds(rate.over_s)}",
    )
    if summary.bands:
        yield _bands(summary.bands)
    yield from map(_fault, summary.faults)
    yield _labelled("Traffic", "; ".join(_accuracy(summary)))
    yield _labelled("Not covered", "; ".join(summary.not_covered))
    yield _labelled("Data", str(folder))


def _bound(rate: float | None) -> str:
    return "-" if rate is None else f"< {100 * rate:.2g}%"


def _bands(bands: list[Band]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold", collapse_padding=True)
    table.add_column("Workload", no_wrap=True)
    for heading in *OUTCOME_STYLES, "first token p50", "p90", "p99", "leak rate":
        table.add_column(heading, justify="right", no_wrap=True)
    for band in bands:
        counts = [f"{band.outcomes.get(name, 0):,}" for name in OUTCOME_STYLES]
        times = [seconds(band.first_token_s.get(name)) for name in ("p50", "p90", "p99")]
        table.add_row(band.name, *counts, *times, _bound(band.leak_rate_under))
    return table


def _fault(fault: FaultResult) -> Text:
    during = ", ".join(f"{count:,} {name}" for name, count in sorted(fault.during.items())) or "no requests"
    recovery = "" if fault.recovery_s is None else f"; recovered in {seconds(fault.recovery_s)}"
    return _labelled(fault.fault, f"{fault.detail}; meanwhile {during}{recovery}")


def _accuracy(summary: Summary) -> Iterator[str]:
    accuracy = summary.accuracy
    if accuracy.prompt_tokens_estimated:
        yield "prompt lengths are an estimate, since the target gave no usage to learn from"
    elif accuracy.worst_prompt_error is not None:
        yield f"prompts within {accuracy.worst_prompt_error:.1%} of the server's count"
    asked, achieved = accuracy.mean_output_tokens_asked, accuracy.mean_output_tokens_achieved
    if asked and achieved is not None:
        yield f"output {achieved:,.0f} of {asked:,.0f} tokens asked"
    else:
        yield "output lengths unknown"
    if summary.needles_asked:
        yield f"needles {summary.needles_found:,} of {summary.needles_asked:,}"
    if accuracy.worst_late_s > 0.25:
        yield f"the tester sent up to {seconds(accuracy.worst_late_s)} late"
