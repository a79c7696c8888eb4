"""The steps of capacity searches as CSV, one row each."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from firedamp.record.capacity import CurvePoint, Step
from firedamp.record.comparison import Comparison
from firedamp.record.latency import MEASURES
from firedamp.record.store import write_whole
from firedamp.report.latency_words import STATISTICS
from firedamp.spec.errors import InputError, os_error_as_input
from firedamp.spec.text import plain

_TIMES = [(measure, name) for measure in MEASURES for name in STATISTICS]
_FIRST = "build", "verdict", "answers_verified", "step", "load", "unit", "fate", "answers"


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that opens like a formula."""
    return f"'{plain(name)}" if name.lstrip().startswith(("=", "+", "-", "@")) else plain(name)


def curve_csv(searches: Iterable[tuple[str, str, bool, list[Step]]]) -> str:
    """Takes each search's name, verdict, whether it only made load, and steps."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow([*_FIRST, *CurvePoint.__struct_fields__, *(f"{measure}_{name}_s" for measure, name in _TIMES)])
    for name, verdict, is_load_only, steps in searches:
        for step in sorted(steps, key=lambda step: step.rate):
            times_s, answers = (step.latency.times_s, step.latency.answers) if step.latency else ({}, 0)
            facts = _as_text(name), verdict, not is_load_only, step.folder, f"{step.rate:g}", step.unit, step.fate
            point = (getattr(step.point, field, None) for field in CurvePoint.__struct_fields__)
            figures = [*point, *(times_s.get(measure, {}).get(statistic) for measure, statistic in _TIMES)]
            writer.writerow([*facts, answers, *("" if value is None else f"{value:.6g}" for value in figures)])
    return text.getvalue()


def write_curves(path: Path, comparison: Comparison) -> None:
    if not (searches := [entry for entry in comparison.entries if entry.curve]):
        raise InputError("--csv writes the steps of capacity searches, and none of these is one")
    with os_error_as_input(f"--csv: cannot write {path}"):
        write_whole(path, curve_csv((e.build, e.verdict, e.load_only, e.curve) for e in searches).encode())
