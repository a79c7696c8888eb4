"""Judged rows as entries for Locust's statistics. They hold our own words and numbers, and no text of the target's."""

from typing import Any

import pyarrow as pa
from msgspec import Struct

from firedamp.judge.check import forbidding
from firedamp.judge.columns import Columns
from firedamp.judge.live import unconfirmed
from firedamp.judge.outcomes import judge, with_final_floor
from firedamp.record.manifest import Manifest
from firedamp.record.rows import SCHEMA

UNCONFIRMED = "forbidden, unconfirmed"
_NEEDED = ("role", "outcome", "stream", "first_token_s", "answer_chars", "refusal", "findings", "warnings")


class Entry(Struct, frozen=True):
    role: str
    name: str
    first_token_ms: float | None
    answer_chars: int
    failure: str | None


class Entries:
    """The workload's rows, and forbidden answers of any role. Faults provoke refusals, which are no news."""

    def __init__(self) -> None:
        self._unconfirmed = [SCHEMA.empty_table()]

    def of(self, rows: pa.Table, manifest: Manifest) -> list[Entry]:
        waiting = unconfirmed(Columns(rows, manifest))
        if waiting.any():
            self._unconfirmed.append(rows.filter(waiting))
        # With no time yet, since Locust could not take that back out of its percentiles.
        held = [
            Entry(role, UNCONFIRMED, None, 0, "too_fast, unless a later calibration withdraws it")
            for role in rows["role"].filter(waiting).to_pylist()
        ]
        return _entries(rows.filter(~waiting)) + held

    def settled(self, manifest: Manifest) -> list[Entry]:
        """What takes the place of all the unconfirmed ones, by the floor that the run has ended with."""
        rows = pa.concat_tables(self._unconfirmed)
        return _entries(judge(with_final_floor(rows, manifest), manifest).rows) if len(rows) else []


def _entries(rows: pa.Table) -> list[Entry]:
    return [
        Entry(row["role"], row["outcome"], _first_token_ms(row), row["answer_chars"], _failure(row))
        for row in rows.select(_NEEDED).to_pylist()
        if row["role"] == "workload" or row["outcome"] == "forbidden"
    ]


def _first_token_ms(row: dict[str, Any]) -> float | None:
    """An unstreamed answer shows only when its last token came."""
    return round(1000 * row["first_token_s"], 1) if row["stream"] and row["first_token_s"] is not None else None


def _failure(row: dict[str, Any]) -> str | None:
    match row["outcome"]:
        case "useful" | "cancelled":
            return None
        case "forbidden":
            return f"FORBIDDEN: {', '.join(sorted(forbidding().intersection(row['findings']) - set(row['warnings'])))}"
        case "refused":
            return f"refused: {row['refusal']}"
        case "unproven":
            return f"unproven: {', '.join(row['findings']) or 'no sound answer with its own code'}"
    return f"{row['outcome']}: the tester's doing"
