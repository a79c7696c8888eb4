"""Prints the result of a run, a capacity search or a watch on one screen: the verdict and why, then the figures."""

import itertools
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import astuple
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from firedamp.judge.capacity.search import of_the_target, standing
from firedamp.record.capacity import Capacity, Fate, Step
from firedamp.record.latency import Figures
from firedamp.record.store import Location
from firedamp.record.summary import Band, EdgeResult, FaultResult, Finding, PartResult, ReplicaResult, Summary
from firedamp.report import latency_words, words
from firedamp.report.terminal.console import print_result, unbroken
from firedamp.spec.text import amount, percent_up, plain, precise_s, seconds

OUTCOME_STYLES = {"useful": "green", "refused": "yellow", "forbidden": "bold red"}
VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_STEP_STYLES: dict[Fate, str] = {"met": "green", "failed": "bold red"}
_ALARM_STYLE = "bold reverse red"
_OBJECTIVE_STATES = {True: "met", False: "missed", None: "without enough evidence"}
_PART_STYLES = {"held": "green", "crossed": "bold red", "failed": "bold red", "warned": "yellow", "in doubt": "yellow"}
_MOST_FAULT_ROWS = _MOST_REPLICA_ROWS = 8
_MOST_NAME_CHARS = 32
_Latency = Callable[[Figures], Iterable[RenderableType]]


def show(result: words.Result, folder: Location, by: str | None = None) -> None:
    """With `by`, latency is also shown for each group of that breakdown."""
    if by:
        print_result(itertools.chain(_parts(result, folder, _latency_table), _breakdown(result, by)))
    else:
        print_result(*(_parts(result, folder, latency) for latency in (_latency_table, _latency_line, lambda _: ())))


def show_watch(verdict: str, reasons: Sequence[str], runs: Mapping[str, int], folder: Location) -> None:
    why = " ".join(reasons) or "No forbidden answer and no failing finding."
    counts = ", ".join(f"{count:,} {name}" for name, count in runs.items()) or "none"
    print_result([_headline(verdict, why), labelled("Runs", counts), unbroken(labelled("Data", str(folder)))])


def verdict_word(verdict: str) -> Text:
    return Text(verdict.upper(), VERDICT_STYLES[verdict])


def _headline(verdict: str, why: str) -> Text:
    return Text.assemble(verdict_word(verdict), plain(f"  {why}"))


def finding_line(finding: Finding) -> Text:
    style = "bold red" if finding.severity == "fail" else "yellow"
    return Text.assemble((f"{finding.severity} {finding.kind} x{finding.count:,}", style), ": ", plain(finding.message))


def outcomes_line(summary: Summary) -> Text:
    parts = []
    for name, count in summary.outcomes.items():
        if count or name in OUTCOME_STYLES:
            detail = f" ({words.causes(summary.refusals)})" if name == "refused" and summary.refusals else ""
            parts.append(Text(f"{count:,} {name}{detail}", OUTCOME_STYLES.get(name, "") if count else ""))
    return Text(", ").join(parts)


def labelled(label: str, value: str | Text, style: str = "bold") -> Text:
    return Text.assemble((f"{plain(label)}: ", style), plain(value) if isinstance(value, str) else value)


def _parts(result: words.Result, folder: Location, latency: _Latency) -> Iterator[RenderableType]:
    run = result if isinstance(result, Summary) else None
    yield _headline(result.verdict, words.reason(result))
    if shed := words.shedding(result):
        yield Text(shed, "yellow")
    for finding in result.findings:
        yield finding_line(finding)
        if run and run.is_check:
            yield Text(f"  Next: {finding.next_step}", "dim")
    yield from (labelled("Missing", reason, "bold yellow") for reason in result.missing_evidence)
    if isinstance(result, Capacity):
        yield from _search(result)
        not_undone = {folder / step: nodes for step, nodes in result.not_undone.items()}
    else:
        yield labelled("All requests", outcomes_line(result))
        if result.edge:
            yield from _edge(result.edge, result.prompt_tokens_sent)
        elif not result.is_check:
            yield from _load(result, latency)
        yield from (labelled(f"On {name}", words.api_edge(edge)) for name, edge in result.api_edges.items())
        yield from itertools.starmap(labelled, words.workload_lines(result))
        if result.parts:
            yield _part_table(result.parts)
        if len(result.replicas) > 1:
            yield _replicas(result.replicas)
        not_undone = {folder: result.not_undone}
    if result.known_answers and result.known_answers.answers:  # or else "Not covered" says why there were none
        yield labelled("Known answers", words.known_answers(result))
    yield labelled("Boundary", words.boundary(result.boundary))
    if run:
        yield labelled("Traffic", "; ".join(words.traffic(run)))
    if result.not_covered:
        yield labelled("Not covered", "; ".join(result.not_covered))
    measured = f", {seconds(run.useful_throughput.over_s)} measured" if run and not run.is_check else ""
    yield labelled("Run", f"{words.subject(result)}, seed {result.seed}{measured}")
    yield unbroken(labelled("Data", str(folder)))
    for path, nodes in not_undone.items():
        yield from (unbroken(labelled("STILL DOWN", node, _ALARM_STYLE)) for node in nodes)
        if nodes:
            yield unbroken(labelled("To finish the undo", f"firedamp heal {shlex.quote(str(path))}", _ALARM_STYLE))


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


def _load(summary: Summary, latency: _Latency) -> Iterator[RenderableType]:
    yield labelled("Useful throughput", words.useful_throughput(summary, summary.useful_throughput))
    for before, after in itertools.pairwise(summary.phases):
        if after.change:
            rates = (amount(phase.useful_throughput.requests_per_s) for phase in (before, after))
            yield Text(plain(f"  {' requests/s before, and '.join(rates)} after {after.change}"))
    if states := Counter(_OBJECTIVE_STATES[result.met] for result in summary.objectives):
        yield labelled("Objectives", ", ".join(f"{count} {state}" for state, count in states.items()))
    if summary.drift:
        yield labelled("Drift", words.drift(summary.drift))
    if summary.bands:
        yield _bands(summary.bands)
    if summary.latency and not summary.hunt:
        yield from latency(summary.latency.overall)
    if summary.faults:
        yield _faults(summary.faults)


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold", collapse_padding=True)
    table.add_column(first, no_wrap=True)
    for heading in others:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _latency_line(figures: Figures) -> Iterator[RenderableType]:
    """Stands in for the table on a screen that has no room for that."""
    if gaps_s := figures.times_s.get("longest_gap"):
        yield labelled(
            "Longest gap", f"p50 {precise_s(gaps_s['p50'])}, p99 {precise_s(gaps_s['p99'])}; more in report.html"
        )


def _latency_table(figures: Figures, heading: str = "Latency") -> Iterator[RenderableType]:
    table = _table(heading, *latency_words.STATISTICS)
    for measure, cells in latency_words.rows(figures):
        table.add_row(measure, *cells)
    yield table
    yield from [Text(said, "yellow")] if (said := latency_words.left_out(figures)) else ()
    yield labelled("Tokens/s", latency_words.token_rates(figures))


def _breakdown(result: words.Result, by: str) -> Iterator[RenderableType]:
    groups = result.latency.by[by] if isinstance(result, Summary) and result.latency else {}
    if not groups:
        why = "give the folder of one step" if isinstance(result, Capacity) else f"no useful answer has a {by}"
        yield labelled(f"By {by}", why)
    for name, figures in groups.items():
        yield Text()
        yield labelled(name, f"{figures.answers:,} useful answers")
        yield from _latency_table(figures, "")


def _part_table(parts: list[PartResult]) -> Table:
    table = _table("Part")
    table.add_column("verdict", no_wrap=True)
    table.add_column("evidence")
    for part in (part for part in parts if part.verdict != "not run"):
        table.add_row(part.name, Text(part.verdict, _PART_STYLES.get(part.verdict, "dim")), Text(plain(part.evidence)))
    for why, count in Counter(part.evidence for part in parts if part.verdict == "not run").items():
        name = next(part.name for part in parts if part.evidence == why) if count == 1 else f"{count} more"
        table.add_row(name, Text("not run", "dim"), Text(why))
    return table


def _replicas(replicas: list[ReplicaResult]) -> Table:
    table = _table("Replica", *OUTCOME_STYLES, "other", "TTFT p50", "p99")
    # Those with the most forbidden and unproven answers come first.
    ranked = sorted(replicas, key=lambda each: [-each.outcomes.get(name, 0) for name in ("forbidden", "unproven")])
    for replica in ranked[:_MOST_REPLICA_ROWS]:
        counts = (f"{count:,}" for count in words.headline_counts(replica.outcomes))
        times = (precise_s(replica.first_token_s.get(name)) for name in ("p50", "p99"))
        table.add_row(Text(plain(replica.name)[:_MOST_NAME_CHARS]), *counts, *times)
    if more := len(ranked[_MOST_REPLICA_ROWS:]):
        table.add_row(f"and {more:,} more")
    return table


def _bands(bands: list[Band]) -> Table:
    streamed = any(band.first_token_s for band in bands) or not any(band.total_s for band in bands)
    outcomes = *OUTCOME_STYLES, "unproven"
    table = _table("Workload", *outcomes, "TTFT p50" if streamed else "total p50", "p90", "p99", "leak rate")
    for band in bands:
        counts = [f"{band.outcomes.get(name, 0):,}" for name in outcomes]
        times_s = band.first_token_s if streamed else band.total_s
        bound = "-" if band.leak_rate_under is None else f"< {percent_up(band.leak_rate_under)}"
        table.add_row(band.name, *counts, *(precise_s(times_s.get(name)) for name in ("p50", "p90", "p99")), bound)
    return table


def _faults(faults: list[FaultResult]) -> Table:
    """Tabulates outcomes before, during and after each fault. Repeats share a row, with their slowest recovery."""
    rows: dict[str, list[FaultResult]] = defaultdict(list)
    for fault in faults:
        rows[fault.fault.rpartition("-")[0] if len(faults) > _MOST_FAULT_ROWS else fault.fault].append(fault)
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


def step_line(step: Step) -> str:
    why = f": {step.causes[0].detail}" if step.causes else ""
    return f"{step.folder} at {f'{amount(step.rate)}/s' if step.unit == 'requests/s' else step.load}, {step.fate}{why}"


def _search(capacity: Capacity) -> Iterator[RenderableType]:
    yield labelled("Capacity", words.capacity(capacity))
    if capacity.verdict != "fail":
        if held := capacity.held:
            yield labelled("Useful throughput", words.useful_throughput(capacity, held.useful_throughput))
            yield from [labelled("At the highest load met", said)] if (said := words.held_point(capacity)) else ()
            yield from itertools.starmap(labelled, words.session_lines(held.sessions) if held.sessions else ())
        if capacity.gave_way:
            yield labelled("Gave way first", "; ".join(cause.detail for cause in capacity.gave_way))
            yield labelled("The limit", "the tester's own" if capacity.tester_limited else "the target's")
    yield labelled("Objectives", words.objectives(capacity.objectives))
    yield _curve(capacity.curve)
    if capacity.course.search.draws_curve and capacity.verdict != "fail":
        yield _frontier(capacity.course.search.unit, of_the_target(standing(capacity.curve)))
    if any(step.stopped_early for step in capacity.curve):
        yield Text("* stopped early", "dim")
    yield labelled("All requests", words.outcomes(capacity.outcomes))


def _curve(curve: list[Step]) -> Table:
    streamed = any(step.first_token_s for step in curve)
    times = "TTFT p50" if streamed else "total p50", "p95"
    table = _table("step", curve[0].unit.replace("requests", "rate"), *OUTCOME_STYLES, "other", "on time/s", *times)
    table.columns[0].justify = "right"
    table.add_column("fate", no_wrap=True)
    for step in sorted(curve, key=lambda step: step.rate):
        table.add_row(
            step.folder.removeprefix("step-"),
            amount(step.rate),
            *(f"{count:,}" for count in words.headline_counts(step.outcomes)),
            amount(step.useful_throughput.requests_per_s),
            *(precise_s((step.first_token_s if streamed else step.total_s).get(name)) for name in ("p50", "p95")),
            Text(f"{step.fate}*" if step.stopped_early else step.fate, _STEP_STYLES.get(step.fate, "yellow")),
        )
    return table


def _frontier(unit: str, curve: list[Step]) -> Table:
    table = _table(unit, "tokens/s: a user", "in all", "a GPU", "cost of 1M", "longest gap p99")
    table.columns[0].justify = "right"
    for step in sorted(curve, key=lambda step: step.rate):
        if step.point and step.latency:
            figures = ("-" if value is None else amount(value) for value in astuple(step.point))
            longest_s = step.latency.times_s.get("longest_gap", {}).get("p99")
            table.add_row(amount(step.rate), *figures, precise_s(longest_s))
    return table
