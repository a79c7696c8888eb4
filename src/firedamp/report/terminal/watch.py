"""Prints the result of `firedamp watch` when it ends."""

from collections.abc import Mapping, Sequence

from rich.text import Text

from firedamp.record.store import Location
from firedamp.report.terminal.console import print_result
from firedamp.report.terminal.run import VERDICT_STYLES, data_line, labelled
from firedamp.spec.text import plain


def show(verdict: str, reasons: Sequence[str], runs: Mapping[str, int], folder: Location) -> None:
    why = " ".join(reasons) or "No forbidden answer and no failing finding."
    counts = ", ".join(f"{count:,} {name}" for name, count in runs.items()) or "none"
    headline = Text.assemble((verdict.upper(), VERDICT_STYLES[verdict]), plain(f"  {why}"))
    print_result([headline, labelled("Runs", counts), data_line(folder)])
