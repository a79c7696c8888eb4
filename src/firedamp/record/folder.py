"""The run folder.

While a run goes on, its rows arrive as small immutable segments, which are then compacted into Parquet parts. A
segment holds results, and intents for the requests in flight. A part is named for the last segment that it covers, so
at whatever moment a run is killed, each request is read exactly once: from its part, from a later segment, or, where
it only ever had an intent, as `lost`.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from firedamp.record import journal
from firedamp.record.manifest import FORMAT, Manifest
from firedamp.record.rows import SCHEMA
from firedamp.spec.errors import InputError

_NOTE = b"note"
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)  # cheaper than writing it all
_REPORTS = ("report.html", "junit.xml", "summary.md")


def write_whole(path: Path, data: bytes | pa.Buffer) -> None:
    """A reader sees all of the file or none, and only its owner may read it."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", suffix=".tmp", delete=False) as draft:
        draft.write(data)
    Path(draft.name).replace(path)


def write_json(path: Path, value: object) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_parquet(path: Path, rows: pa.Table) -> None:
    buffer = pa.BufferOutputStream()
    # Dictionaries would more than double the cost, and zstd does better without them.
    pq.write_table(rows, buffer, compression="zstd", use_dictionary=False)
    write_whole(path, buffer.getvalue())


def _read(path: Path, schema: pa.Schema, reader: Callable[[Path], pa.Table]) -> pa.Table:
    try:
        return reader(path).select(schema.names).cast(schema)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def read_parquet(path: Path, schema: pa.Schema) -> pa.Table:
    return _read(path, schema, lambda path: pq.ParquetFile(path).read())


def _open(segment: Path) -> pa.RecordBatchReader:
    return pa.ipc.open_stream(segment.read_bytes())


def _number(path: Path) -> int:
    number = path.stem.partition("-")[2]
    if not number.isdecimal():
        raise InputError(f"{path} is not a file that the run wrote; move it out of the run folder")
    return int(number)


class Tail(NamedTuple):
    """What a run has stored since its last part."""

    last_segment: int
    rows: pa.Table  # each request's latest
    note: bytes  # of the last segment


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / journal.FILE_NAME
        self.summary = path / "summary.json"
        self._manifest = path / "run.json"
        self._requests = path / "requests"
        self._segments = path / "segments"

    @classmethod
    def named_for(cls, name: str, parent: Path = Path("runs")) -> "RunFolder":
        safe = "".join(letter if letter.isalnum() else "-" for letter in name)[:60]
        return cls(parent / f"{datetime.now():%Y%m%d-%H%M%S}-{safe}-{os.urandom(2).hex()}")

    def check_free(self) -> None:
        if self._manifest.exists():
            raise InputError(f"--out {self.path} already holds a run; choose another folder")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file, not a folder")
        reports = (self.path / name for name in _REPORTS)
        for taken in self._requests, self._segments, self.journal, self.summary, *reports:
            if taken.exists():
                raise InputError(f"--out {self.path} already holds {taken.name}; choose another folder")
        nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"--out {self.path}: cannot write in {nearest}")

    def create(self, manifest: Manifest) -> None:
        self.check_free()
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A folder that holds other things keeps its mode; all that we put in it is private anyway.
            if not any(self.path.iterdir()):
                self.path.chmod(0o700)
            self._requests.mkdir(mode=0o700)  # fails for the second of two runs that race for the folder
            self._segments.mkdir(mode=0o700)
            self.journal.touch(mode=0o600)
            self.write_manifest(manifest)
        except OSError as error:
            raise InputError(f"--out {self.path}: {error.strerror}") from None

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self._manifest, manifest)

    def read_manifest(self) -> Manifest:
        try:
            stored = msgspec.json.decode(self._manifest.read_bytes(), type=dict)
            if stored.get("format") != FORMAT:
                raise InputError(f"{self._manifest}: format {stored.get('format')} is not one that this Firedamp reads")
            return msgspec.convert(stored, Manifest, str_keys=True)
        except OSError as error:
            raise InputError(f"{self.path} is not a run folder: run.json: {error.strerror}") from None
        except msgspec.DecodeError as error:
            raise InputError(f"{self._manifest} is damaged: {error}") from None

    def write_segment(self, number: int, rows: pa.Table, note: bytes = b"") -> None:
        """The note is the collector's, for its successor."""
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, SCHEMA.with_metadata({_NOTE: note}), options=_COMPRESSED) as writer:
            writer.write_table(rows)
        write_whole(self._segments / f"segment-{number:09}.arrow", buffer.getvalue())

    def write_part(self, last_segment: int, rows: pa.Table) -> None:
        """Stores the results of the segments up to this one, and drops those segments."""
        write_parquet(self._requests / f"part-{last_segment:09}.parquet", rows)
        for segment in self._segments.glob("segment-*.arrow"):
            if _number(segment) <= last_segment:
                segment.unlink()

    def drop_segments(self) -> None:
        for draft in self._segments.glob(".*.tmp"):  # of a collector that was killed
            draft.unlink()
        self._segments.rmdir()

    def reopen(self, manifest: Manifest) -> None:
        """For a run that is to carry on. Its result so far is out of date from here."""
        try:
            self._segments.mkdir(mode=0o700, exist_ok=True)
            self.write_manifest(manifest)
            for result in self.summary, *(self.path / name for name in _REPORTS):
                result.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot write in {self.path}: {error.strerror}") from None

    def revise(self, revised: Callable[[pa.Table], pa.Table | None]) -> None:
        """Rewrites each part for which `revised` returns rows."""
        for part in self._parts():
            if (rows := revised(pq.ParquetFile(part).read())) is not None:
                write_parquet(part, rows)

    def rows(self) -> Iterator[pa.Table]:
        """Every request once, a part at a time."""
        yield from self.compacted()
        if len(rows := self.tail().rows):
            yield rows

    def compacted(self) -> Iterator[pa.Table]:
        """The rows of the parts that there are now, each read when it is asked for."""
        return (read_parquet(part, SCHEMA) for part in self._parts())

    def tail(self) -> Tail:
        covered = max(map(_number, self._parts()), default=0)
        segments = [path for path in sorted(self._segments.glob("segment-*.arrow")) if _number(path) > covered]
        if not segments:
            return Tail(covered, SCHEMA.empty_table(), b"")
        rows = pa.concat_tables(_read(segment, SCHEMA, lambda path: _open(path).read_all()) for segment in segments)
        rows = rows.append_column("position", pa.array(range(len(rows)), pa.int64()))
        latest = rows.group_by("number", use_threads=False).aggregate([("position", "max")])["position_max"]
        rows = rows.filter(pc.is_in(rows["position"], latest.combine_chunks())).drop_columns("position")
        return Tail(_number(segments[-1]), rows, (_open(segments[-1]).schema.metadata or {}).get(_NOTE, b""))

    def _parts(self) -> list[Path]:
        return sorted(self._requests.glob("part-*.parquet"), key=_number)
