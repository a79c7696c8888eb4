"""The target's own metrics, as a run has scraped them: `target-metrics/*.parquet`."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from firedamp.record.folder import number_of, read_parquet, write_parquet
from firedamp.record.store import Location, listed

FOLDER = "target-metrics"
KV_USE = "firedamp:kv_use"  # from 0 to 1, whatever the engine calls it
SCHEMA = pa.schema(
    {
        "at": pa.timestamp("us", tz="UTC"),
        "at_s": pa.float64(),
        "node": pa.string(),
        "name": pa.string(),
        "labels": pa.map_(pa.string(), pa.string()),
        "value": pa.float64(),
    }
)


class Sample(NamedTuple):
    at: datetime
    at_s: float  # on the run's clock
    node: str
    name: str
    labels: dict[str, str]
    value: float


def last_part(run: Location) -> int:
    """Returns the number of the last part, since a run that is resumed has some already."""
    return max(map(number_of, listed(run / FOLDER, "part-[0-9]*.parquet")), default=0)


def write(run: Location, part: int, samples: Sequence[Sample]) -> None:
    (run / FOLDER).mkdir(mode=0o700, exist_ok=True)
    rows = pa.Table.from_pylist([sample._asdict() for sample in samples], SCHEMA)
    write_parquet(run / FOLDER / f"part-{part:09}.parquet", rows)


def read(run: Location, name: str) -> pa.Table:
    """One metric's samples, in order of time. A target with no metrics leaves none."""
    parts = (read_parquet(part, SCHEMA) for part in listed(run / FOLDER, "part-*.parquet"))
    return pa.concat_tables([SCHEMA.empty_table(), *(part.filter(pc.field("name") == name) for part in parts)])
