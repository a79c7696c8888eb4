"""Reads a Mooncake or Azure trace, a row at a time."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO

import msgspec
from msgspec import Meta, Struct

from firedamp.spec import units
from firedamp.spec.errors import InputError

BLOCK_TOKENS = 512  # that one of Mooncake's ids stands for
_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_Tokens = Annotated[int, Meta(ge=0, le=units.MAX_TOKENS)]


class Row(NamedTuple):
    at_s: float  # from the first row
    prompt_tokens: int
    output_tokens: int
    ids: list[int]  # of its whole blocks; equal ids mean an equal prefix


class _Mooncake(Struct):
    timestamp: float
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] = []
    chat_id: object = None


def read(path: Path) -> Iterator[Row]:
    """Raises InputError, with the line, at the first row that is wrong or out of order."""
    try:
        if path.is_fifo():
            raise InputError(f"{path}: a trace is read more than once, so it can't be a pipe; save it as a file")
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = _Lines(file)
            try:
                yield from _in_order(lines)
            except UnicodeDecodeError:
                raise InputError(f"{path}: not UTF-8 text; unpack it, or save it as UTF-8") from None
            except (ValueError, csv.Error) as error:
                raise InputError(f"{path}, line {lines.number}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read the trace: {error.strerror}") from None


class _Lines:
    """Those that hold anything."""

    def __init__(self, file: TextIO) -> None:
        self._numbered = enumerate(file, 1)
        self.number = 1

    def __iter__(self) -> Iterator[str]:
        for number, line in self._numbered:
            self.number = number
            if line.strip().strip(",;"):
                yield line


def _in_order(lines: _Lines) -> Iterator[Row]:
    first = next(iter(lines), "")
    rows = map(_mooncake, itertools.chain([first], lines)) if first.lstrip().startswith("{") else _azure(first, lines)
    began_s, last_s = None, -math.inf
    for row in rows:
        if not last_s <= row.at_s < math.inf:
            raise ValueError("its time is before that of the row above; sort the trace by time")
        began_s, last_s = row.at_s if began_s is None else began_s, row.at_s
        yield row._replace(at_s=row.at_s - began_s)
    if began_s is None:
        raise ValueError("the trace has no rows")


def _mooncake(line: str) -> Row:
    row = msgspec.json.decode(line, type=_Mooncake, strict=False)
    if row.chat_id is not None:
        raise ValueError("'chat_id' marks a Bailian trace, whose units are not Mooncake's, and which is not read")
    if row.hash_ids and abs(len(row.hash_ids) - row.input_length / BLOCK_TOKENS) > 1:
        raise ValueError(
            f"{len(row.hash_ids)} hash_ids for {row.input_length} tokens; each must stand for {BLOCK_TOKENS}"
        )
    return Row(
        row.timestamp / 1000, row.input_length, row.output_length, row.hash_ids[: row.input_length // BLOCK_TOKENS]
    )


def _letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.lower())


def _azure(header: str, lines: _Lines) -> Iterator[Row]:
    if not all(name in _letters(header) for name in _AZURE_COLUMNS):
        raise ValueError(
            "expected a Mooncake trace (JSON lines) or Azure's (CSV with TIMESTAMP, ContextTokens, GeneratedTokens)"
        )
    delimiter = csv.Sniffer().sniff(header, ",;\t").delimiter
    names = list(map(_letters, header.split(delimiter)))
    if missing := [name for name in _AZURE_COLUMNS if name not in names]:
        raise ValueError(f"no column is headed {missing[0]}")
    columns = [names.index(name) for name in _AZURE_COLUMNS]
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        if len(cells) <= max(columns) or any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"{len(cells)} cells under {len(names)} headings")
        at, *lengths = (cells[column].strip() for column in columns)
        moment = datetime.fromisoformat(at)
        prompt_tokens, output_tokens = (units.count(length.removesuffix(".0")) for length in lengths)
        if max(prompt_tokens, output_tokens) > units.MAX_TOKENS:
            raise ValueError(f"a length is over {units.MAX_TOKENS:,} tokens")
        yield Row(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), prompt_tokens, output_tokens, [])
