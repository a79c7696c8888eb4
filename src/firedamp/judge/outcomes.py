"""Joins rows with the floor and the checks, and gives each its outcome. The collector and `report` both call this."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from firedamp.judge.check import RowCheck, row_checks
from firedamp.judge.columns import Columns, Floats, Mask
from firedamp.judge.floor import PROVISIONAL, floor_s
from firedamp.judge.guard import guarded
from firedamp.judge.objectives import too_slow
from firedamp.record.manifest import Manifest
from firedamp.record.rows import with_columns


class Judged(NamedTuple):
    rows: pa.Table
    crashed: list[str]  # checks that could not run


def _floor_s(rows: Columns) -> Floats:
    return floor_s(rows.manifest, rows["new_tokens"])


def with_floor(rows: pa.Table, manifest: Manifest) -> pa.Table:
    return with_columns(rows, floor_s=Columns(rows, manifest).by_model(_floor_s))


def with_final_floor(rows: pa.Table, manifest: Manifest) -> pa.Table:
    """A row that an early floor failed gets the benefit of what the run learnt later. Others keep their floor."""
    columns = Columns(rows, manifest)
    final_s = np.minimum(columns["floor_s"], columns.by_model(_floor_s))
    return with_columns(rows, floor_s=np.where(columns.failed(PROVISIONAL), final_s, columns["floor_s"]))


def judge(rows: pa.Table, manifest: Manifest) -> Judged:
    """Reads the facts and `floor_s`, and ignores any earlier judgement."""
    columns = Columns(rows, manifest)
    findings: dict[str, Mask] = {}
    warnings: dict[str, Mask] = {}
    forbidden = columns.nothing.copy()
    crashed: set[str] = set()
    for check in row_checks():
        found, only_warns = columns.nothing, columns.nothing
        with guarded(check.name, crashed):
            found, only_warns = _masks(check(), columns)
        findings[check.name] = found
        if not (manifest.strict and check.fails_when_strict):
            warnings[check.name] = found & only_warns
        if check.forbids:
            forbidden |= found & ~only_warns
    flawed = findings.get("false_success", columns.nothing) | columns.fallback | (columns["answer_chars"] == 0)
    flawed |= columns.among("ending", "cut")
    if manifest.load_only:
        flawed |= columns.among("finish_reason", "content_filter")
    else:
        # Made to write on past its end, a healthy model may well repeat itself.
        flawed |= columns["degenerate"] & ~(columns.padded & columns.full_length)
        flawed |= ~columns["own_code"] | columns.has("damage")
    first_that_fits = {
        "forbidden": forbidden,
        "unsent": columns.among("ending", "unsent"),
        "lost": columns.among("ending", "lost"),
        "cancelled": columns.among("ending", "cancelled"),
        "refused": columns.has("refusal"),
        "useful": columns.has("finish_reason") & ~flawed,
    }
    outcomes = [*first_that_fits, "unproven"]
    chosen = np.select(list(first_that_fits.values()), range(len(first_that_fits)), outcomes.index("unproven"))
    judged = with_columns(
        rows,
        outcome=pa.array(outcomes).take(chosen),
        on_time=(chosen == outcomes.index("useful")) & ~too_slow(columns),
        findings=_names(findings, len(rows)),
        warnings=_names(warnings, len(rows)),
    )
    return Judged(judged, sorted(crashed))


def _masks(check: RowCheck, rows: Columns) -> tuple[Mask, Mask]:
    found, only_warns = rows.nothing.copy(), rows.nothing.copy()
    for _, mask, of_model in rows.of_each_model:
        found[mask], only_warns[mask] = check.masks(of_model)
    return found, only_warns


def _names(masks: dict[str, Mask], length: int) -> pa.Array:
    """For each row, the names whose masks hold there."""
    masks = {name: mask for name, mask in masks.items() if mask.any()}
    grid = np.array(list(masks.values()), bool).reshape(len(masks), length).T
    offsets = np.concatenate([[0], np.cumsum(grid.sum(axis=1))]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(list(masks), pa.string()).take(np.nonzero(grid)[1]))
