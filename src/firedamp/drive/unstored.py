"""Judges rows that the collector could not store, so that no failure among them goes unseen."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from firedamp.drive.driver import Driver
from firedamp.judge import floor
from firedamp.judge.columns import Columns
from firedamp.judge.outcomes import judge, with_final_floor, with_floor
from firedamp.record.manifest import Manifest
from firedamp.record.rows import SCHEMA, with_columns


def failing_rows(batches: list[pa.Table], manifest: Manifest) -> pa.Table:
    """Returns the rows that have a failing finding, judged, and without their text."""
    rows = pa.concat_tables([SCHEMA.empty_table(), *batches])
    if not len(rows):
        return rows
    no_text = pa.nulls(len(rows), pa.string())
    rows = judge(with_floor(with_columns(rows, answer=no_text).combine_chunks(), manifest), manifest).rows
    manifest = replace(manifest, calibration=floor.lowered(manifest.calibration, Columns(rows, manifest)))
    rows = with_columns(judge(with_final_floor(rows, manifest), manifest).rows, error=no_text)
    return rows.filter(pc.greater(pc.list_value_length(rows["findings"]), pc.list_value_length(rows["warnings"])))


@dataclass
class UnstoredFailures:
    """A source that sends nothing, and returns the failing rows in a driver's outbox.

    It never waits, so it also plays on a driver that has stopped or failed.
    """

    manifest: Manifest

    async def play(self, driver: Driver) -> pa.Table:
        return failing_rows(driver.outbox.unstored(), self.manifest)
