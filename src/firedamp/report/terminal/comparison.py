"""Prints a comparison: the verdict and why, then the runs side by side."""

from collections import Counter
from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from firedamp.judge.compare.comparison import FIGURE_WORDS, adds_nothing, loss
from firedamp.judge.compare.entries import ACCURACY, CAPACITY, SESSIONS, THROUGHPUT, USERS, VERIFIED
from firedamp.record.comparison import Comparison, Contrast, Entry, Estimate
from firedamp.report.terminal.console import print_result, unbroken
from firedamp.report.terminal.result import OUTCOME_STYLES, VERDICT_STYLES, labelled, verdict_word
from firedamp.report.words import UNVERIFIED, boundary
from firedamp.spec.text import amount, plain, precise_s

_ENTRIES_PER_TABLE = 2  # so that a table fits 80 columns
BOUNDARY_WORDS = {"held": "tested, held", "crossed": "CROSSED", "untested": "not tested", "none": "none to test"}


def show(comparison: Comparison) -> None:
    print_result(_parts(comparison))


def _label(at: int) -> str:
    return f"[{at + 1}]"


def _headline(comparison: Comparison) -> Text:
    if gate := comparison.gate:
        words = " ".join(gate.reasons) or "Nothing is worse by that much."
        return labelled(
            f"{gate.verdict.upper()} at {100 * gate.max_regression:g}%", words, VERDICT_STYLES[gate.verdict]
        )
    verdicts = Counter(entry.verdict for entry in comparison.entries)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    return labelled("Runs", f"{counts}. For a verdict on the difference, give --max-regression.")


def _parts(comparison: Comparison) -> Iterator[RenderableType]:
    entries = comparison.entries
    yield _headline(comparison)
    yield Text()
    for at, entry in enumerate(entries):
        yield unbroken(Text.assemble((_label(at), "bold"), plain(f" {entry.name} ({entry.model})")))
        if entry.labels:
            yield Text(plain(f"  {entry.build}"))
        if entry.load_only:
            yield Text(f"  {UNVERIFIED}", "yellow")
        if entry.verdict != "pass":
            why = "; ".join(reason.removesuffix(".") for reason in entry.why)
            yield Text.assemble("  ", labelled(entry.verdict, why, VERDICT_STYLES[entry.verdict]))
    for start in range(0, len(entries), _ENTRIES_PER_TABLE):
        yield Text()
        yield _side_by_side(entries, range(start, min(start + _ENTRIES_PER_TABLE, len(entries))))
    for contrast in comparison.contrasts:
        yield Text()
        yield from _contrast(contrast, entries)


def _interval(figure: Estimate, shown: Callable[[float], str]) -> str:
    if figure.low is None and figure.high is None:
        return "too few to bound"
    if figure.high is None:
        return f"{shown(figure.low or 0)} or more"
    return f"{shown(figure.high)} or less" if figure.low is None else f"{shown(figure.low)} to {shown(figure.high)}"


def figure_in_words(name: str, figure: Estimate | None) -> str:
    if not figure:
        return "-"
    if name == CAPACITY:
        return _interval(figure, amount)
    if name in (SESSIONS, USERS):
        return _interval(figure, "{:,.0f}".format)
    if name == ACCURACY:
        return f"{figure.value:.1%} ({_interval(figure, '{:.1%}'.format)})"
    scale, unit = (1, "") if name in (THROUGHPUT, VERIFIED) else (1000, " ms") if figure.value < 1 else (1, " s")
    return f"{amount(scale * figure.value)}{unit} ({_interval(figure, lambda end: amount(scale * end))})"


def figure_headings(entries: list[Entry]) -> dict[str, str]:
    """Gives the heading of each figure that any of the entries has."""
    return {
        name: f"{words}, /s" if name in (CAPACITY, THROUGHPUT, VERIFIED) else words
        for name, words in FIGURE_WORDS.items()
        if any(name in entry.figures for entry in entries) and not adds_nothing(name, entries)
    }


def _plain_figures(entry: Entry) -> Iterator[tuple[str, str]]:
    if not entry.latency or entry.verdict == "fail":
        return
    overall, held = entry.latency.overall, entry.held
    if gaps_s := overall.times_s.get("gap"):
        yield "gap p50, p99", f"{precise_s(gaps_s['p50'])}, {precise_s(gaps_s['p99'])}"
    rates = {
        "tokens/s for a user": overall.user_tokens_per_s.get("p50"),
        "output tokens/s": overall.output_tokens_per_s,
        "prompt tokens/s computed": overall.computed_prompt_tokens_per_s,
        "output tokens/s for a GPU": held and held.point and held.point.gpu_tokens_per_s,
        "cost of 1M output tokens": held and held.point and held.point.cost_per_million_tokens,
    }
    yield from ((heading, amount(value)) for heading, value in rates.items() if isinstance(value, float))


def plain_figures(entries: list[Entry]) -> dict[str, list[str]]:
    """Gives the figures that have no interval, by heading. A search's are of the highest step that was met."""
    each = [dict(_plain_figures(entry)) for entry in entries]
    return {heading: [own.get(heading, "-") for own in each] for figures in each for heading in figures}


def _side_by_side(entries: list[Entry], positions: range) -> Table:
    shown = [entries[at] for at in positions]
    table = Table("", *map(_label, positions), box=None, pad_edge=False, header_style="bold")
    table.add_row("verdict", *(verdict_word(entry.verdict) for entry in shown))
    table.add_row("scope", *(scope_in_words(entry) for entry in shown))
    table.add_row("boundary", *(BOUNDARY_WORDS[entry.boundary.status] for entry in shown))
    for outcome in dict.fromkeys([*OUTCOME_STYLES, *(name for e in shown for name, n in e.outcomes.items() if n)]):
        table.add_row(outcome, *(f"{entry.outcomes.get(outcome, 0):,}" for entry in shown))
    for name, heading in figure_headings(shown).items():
        table.add_row(heading, *(figure_in_words(name, entry.figures.get(name)) for entry in shown))
    for heading, cells in plain_figures(shown).items():
        table.add_row(heading, *cells)
    if any(entry.known_answers for entry in shown):
        table.add_row("tasks", *map(tasks_in_words, shown))
    table.add_row("rank", *(rank_in_words(entry, entries) for entry in shown))
    return table


def rank_in_words(entry: Entry, entries: list[Entry]) -> str:
    if not entry.rank:
        return "not ranked"
    is_tied = sum(other.rank == entry.rank for other in entries) > 1
    return f"{entry.rank} (no clear difference)" if is_tied else str(entry.rank)


def tasks_in_words(entry: Entry) -> str:
    return ", ".join(dict.fromkeys(entry.known_answers.tasks.values())) if entry.known_answers else "-"


def scope_in_words(entry: Entry) -> str:
    apart = entry.boundary.kept_apart
    return plain(entry.boundary.sharing + (f", {', '.join(apart)} apart" if apart else ""))


def change_in_words(name: str, change: Estimate) -> tuple[str, str, str, str]:
    lost, interval = loss(name, change), _interval(change, lambda end: f"{end:+.0%}")
    word = "worse" if (lost.low or 0) > 0 else "better" if (lost.high or 0) < 0 else "no clear difference"
    figure = FIGURE_WORDS[name] + (", like tasks" if name == ACCURACY else "")
    return figure, f"{change.value:+.0%}", f"({interval})", word


def _contrast(contrast: Contrast, entries: list[Entry]) -> Iterator[RenderableType]:
    entry, base = entries[contrast.entry], entries[contrast.against]
    pair = f"{_label(contrast.entry)} against {_label(contrast.against)}"
    if contrast.relation == "unlike":
        yield labelled(pair, f"not comparable, since they differ in {', '.join(contrast.differs)}.")
        return
    if "fail" in (entry.verdict, base.verdict):
        yield labelled(pair, "not compared, since the speed of a run that failed counts for nothing.")
        return
    doubt = " (inconclusive)" if "inconclusive" in (entry.verdict, base.verdict) else ""
    if contrast.relation == "isolation":
        scopes = f"{scope_in_words(entry)} against {scope_in_words(base)}"
        yield labelled("The cost of isolation", f"{scopes}, {pair}{doubt}")
    else:
        yield labelled(pair, f"the same scope and workload{doubt}")
    table = Table(box=None, show_header=False)
    for name, change in contrast.changes.items():
        table.add_row(*change_in_words(name, change))
    yield table if contrast.changes else Text(" They have no figure in common.")
    if entry.model != base.model:
        yield Text(" The models differ too.", "yellow")
    if contrast.relation == "isolation" and entry.boundary.status != "held":
        words = f" This may be the cost of a boundary that isn't there. {boundary(entry.boundary)}."
        yield Text(plain(words), "yellow")
