"""A capacity search's result, on one screen."""

import shlex
from collections.abc import Iterator, Mapping

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from firedamp.judge.objectives import WORDS, scope_of
from firedamp.record.capacity import Capacity, Fate, Step
from firedamp.record.store import Location
from firedamp.record.summary import Verdict
from firedamp.report.terminal import OUTCOME_STYLES, boundary_in_words, finding_line
from firedamp.report.text import amount, console, plain, seconds
from firedamp.spec.objectives import Objective

VERDICT_STYLES: dict[Verdict, str] = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_FATE_STYLES: dict[Fate, str] = {"met": "green", "failed": "bold red"}


def show(capacity: Capacity, folder: Location) -> None:
    out = console()
    for part in _parts(capacity):
        out.print(part)
    out.print(labelled("Data", str(folder)), soft_wrap=True)
    for step, nodes in capacity.not_undone.items():
        for node in nodes:
            out.print(labelled("STILL DOWN", node, "bold reverse red"))
        heal = f"firedamp heal {shlex.quote(str(folder / step))}"
        out.print(labelled("To finish the undo", heal, "bold reverse red"), soft_wrap=True)


def labelled(label: str, words: str, style: str = "bold") -> Text:
    return Text.assemble((f"{plain(label)}: ", style), plain(words))


def step_line(step: Step) -> str:
    why = f": {step.causes[0].detail}" if step.causes else ""
    return f"{step.folder} at {amount(step.rate)}/s, {step.fate}{why}"


def objectives_in_words(objectives: list[Objective]) -> str:
    def words(objective: Objective) -> str:
        terms = [f"p{100 * objective.met_by:g} {WORDS[name]} within {s:g} s" for name, s in objective.times_s.items()]
        terms += [f"{100 * objective.useful_share:g}% useful"] if objective.useful_share is not None else []
        scope = scope_of(objective, " and ".join(objective.tenants))
        return ", ".join(terms) + f" ({scope})" * (scope != "all requests")

    return "; ".join(map(words, objectives))


def outcomes_in_words(outcomes: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in outcomes.items() if count or name in OUTCOME_STYLES)


def _parts(capacity: Capacity) -> Iterator[RenderableType]:
    chaos = f" with {capacity.plan}" if capacity.plan else ""
    what = f"  {capacity.scenario}{chaos} on {capacity.url} ({capacity.model}), seed {capacity.seed}"
    yield Text.assemble((capacity.verdict.upper(), VERDICT_STYLES[capacity.verdict]), plain(what))
    yield from map(finding_line, capacity.findings)
    yield from (labelled("Missing", reason, "bold yellow") for reason in capacity.missing_evidence)
    yield labelled("Capacity", capacity_in_words(capacity))
    if capacity.verdict != "fail":
        if held := capacity.held:
            rate = held.useful_throughput
            output = "" if rate.output_tokens_per_s is None else f" and {amount(rate.output_tokens_per_s)} output"
            words = f"{amount(rate.requests_per_s)} requests/s, {amount(rate.prompt_tokens_per_s)} prompt{output}"
            yield labelled("Useful throughput", f"{words} tokens/s")
        if capacity.gave_way:
            yield labelled("Gave way first", "; ".join(cause.detail for cause in capacity.gave_way))
            yield labelled("The limit", "the tester's own" if capacity.tester_limited else "the target's")
    yield labelled("Objectives", objectives_in_words(capacity.objectives))
    yield _curve(capacity.curve)
    if any(step.stopped_early for step in capacity.curve):
        yield Text("* stopped early", "dim")
    yield labelled("All requests", outcomes_in_words(capacity.outcomes))
    yield labelled("Boundary", boundary_in_words(capacity.boundary))
    if capacity.not_covered:
        yield labelled("Not covered", "; ".join(capacity.not_covered))


def capacity_in_words(capacity: Capacity) -> str:
    met, missed = capacity.met_rate, capacity.missed_rate
    if capacity.verdict == "fail":
        return "none is stated for a target that failed"
    if not met:
        return f"under {amount(missed)} requests/s" if missed else "unknown"
    doubt = " (inconclusive)" * (capacity.verdict == "inconclusive")
    if missed:
        return f"{amount(met)} to {amount(missed)} requests/s{doubt}"
    bound = ", which is --max-rate" * (met >= capacity.course.search.max_rate)
    return f"at least {amount(met)} requests/s{bound}{doubt}"


def _curve(curve: list[Step]) -> Table:
    streamed = any(step.first_token_s for step in curve)
    table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 0, 0, 1))
    times = "TTFT p50" if streamed else "total p50", "p95"
    for heading in "step", "rate/s", *OUTCOME_STYLES, "other", "useful/s", *times:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("fate", no_wrap=True)
    for step in sorted(curve, key=lambda step: step.rate):
        counts = [step.outcomes.get(name, 0) for name in OUTCOME_STYLES]
        table.add_row(
            step.folder.removeprefix("step-"),
            amount(step.rate),
            *(f"{count:,}" for count in (*counts, sum(step.outcomes.values()) - sum(counts))),
            amount(step.useful_throughput.requests_per_s),
            *(seconds((step.first_token_s if streamed else step.total_s).get(name)) for name in ("p50", "p95")),
            Text(step.fate + "*" * step.stopped_early, _FATE_STYLES.get(step.fate, "yellow")),
        )
    return table
