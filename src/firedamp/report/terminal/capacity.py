"""Prints a capacity search's result on one screen."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from firedamp.record.capacity import Capacity, Fate, Step
from firedamp.record.store import Location
from firedamp.report import words
from firedamp.report.terminal.console import print_result
from firedamp.report.terminal.run import (
    OUTCOME_STYLES,
    data_line,
    finding_line,
    headline,
    labelled,
    run_line,
    undo_lines,
)
from firedamp.spec.text import amount, seconds

_STEP_STYLES: dict[Fate, str] = {"met": "green", "failed": "bold red"}


def show(capacity: Capacity, folder: Location) -> None:
    print_result(_parts(capacity, folder))


def step_line(step: Step) -> str:
    why = f": {step.causes[0].detail}" if step.causes else ""
    return f"{step.folder} at {amount(step.rate)}/s, {step.fate}{why}"


def _parts(capacity: Capacity, folder: Location) -> Iterator[RenderableType]:
    yield headline(capacity)
    yield from map(finding_line, capacity.findings)
    yield from (labelled("Missing", reason, "bold yellow") for reason in capacity.missing_evidence)
    yield labelled("Capacity", words.capacity(capacity))
    if capacity.verdict != "fail":
        if held := capacity.held:
            yield labelled("Useful throughput", words.rates(held.useful_throughput))
        if capacity.gave_way:
            yield labelled("Gave way first", "; ".join(cause.detail for cause in capacity.gave_way))
            yield labelled("The limit", "the tester's own" if capacity.tester_limited else "the target's")
    yield labelled("Objectives", words.objectives(capacity.objectives))
    yield _curve(capacity.curve)
    if any(step.stopped_early for step in capacity.curve):
        yield Text("* stopped early", "dim")
    yield labelled("All requests", words.outcomes(capacity.outcomes))
    yield labelled("Boundary", words.boundary(capacity.boundary))
    if capacity.not_covered:
        yield labelled("Not covered", "; ".join(capacity.not_covered))
    yield run_line(capacity)
    yield data_line(folder)
    for step, nodes in capacity.not_undone.items():
        yield from undo_lines(nodes, folder / step)


def _curve(curve: list[Step]) -> Table:
    streamed = any(step.first_token_s for step in curve)
    table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 0, 0, 1))
    times = "TTFT p50" if streamed else "total p50", "p95"
    for heading in "step", "rate/s", *OUTCOME_STYLES, "other", "useful/s", *times:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("fate", no_wrap=True)
    for step in sorted(curve, key=lambda step: step.rate):
        table.add_row(
            step.folder.removeprefix("step-"),
            amount(step.rate),
            *(f"{count:,}" for count in words.headline_counts(step.outcomes)),
            amount(step.useful_throughput.requests_per_s),
            *(seconds((step.first_token_s if streamed else step.total_s).get(name)) for name in ("p50", "p95")),
            Text(f"{step.fate}*" if step.stopped_early else step.fate, _STEP_STYLES.get(step.fate, "yellow")),
        )
    return table
