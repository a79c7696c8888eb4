"""Reads a Mooncake or Azure trace, a row at a time."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO

import msgspec
from msgspec import Meta, Struct

from firedamp.spec import units
from firedamp.spec.errors import InputError
from firedamp.traffic.traces.times import Times

BLOCK_TOKENS = 512  # that one of Mooncake's ids stands for
MAX_LINE_CHARS = 4 << 20
MAX_TITLE_LINES = 20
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
    import clevercsv.encoding  # too slow an import for every driver

    try:
        if path.is_fifo():
            raise InputError(f"{path}: a trace is read more than once, so it can't be a pipe; save it as a file")
        # The encoding is told from the file's start. All that we read is ASCII, so an odd byte later on does no harm.
        with path.open(encoding=clevercsv.encoding.get_encoding(path), errors="replace", newline="") as file:
            lines = _Lines(file)
            try:
                yield from _in_order(lines)
            except RecursionError:
                raise InputError(f"{path}, line {lines.number}: its brackets nest too deeply") from None
            except (ValueError, clevercsv.Error) as error:
                raise InputError(f"{path}, line {lines.number}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read the trace: {error.strerror}") from None


class _Lines:
    """Those that hold anything."""

    def __init__(self, file: TextIO) -> None:
        self._numbered = enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1)
        self.number = 1

    def __iter__(self) -> Iterator[str]:
        for number, line in self._numbered:
            self.number = number
            if len(line) > MAX_LINE_CHARS:
                raise ValueError(f"it is longer than the limit of {MAX_LINE_CHARS:,} characters")
            if line.strip(' \t\r\n,;|"'):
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
    row = msgspec.json.decode(line.lower(), type=_Mooncake, strict=False)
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


def _length(cell: str) -> int:
    """A spreadsheet may add decimals, or an exponent, which is whole only if no digit was rounded away."""
    if found := re.fullmatch(r"(\d)[.,](\d{1,9})E\+(\d\d)", cell, re.IGNORECASE):
        digits, places = found[1] + found[2], int(found[3]) + 1
        if len(digits) >= places and not digits[places:].strip("0"):
            return int(digits[:places])
    return units.count(re.sub(r"[.,]00?$", "", cell))


def _header(first: str, lines: _Lines) -> str:
    problem = (
        "expected a Mooncake trace (JSON lines: an object on each, with no brackets around them) or Azure's (CSV with "
        "TIMESTAMP, ContextTokens, GeneratedTokens), as plain text: not packed, and no workbook"
    )
    at = 1
    for line in itertools.chain([first], itertools.islice(lines, MAX_TITLE_LINES)):
        if not (missing := [name for name in _AZURE_COLUMNS if name not in _letters(line)]):
            return line
        if len(missing) == 1:
            problem, at = f"no column is headed {missing[0]}", lines.number
    lines.number = at
    raise ValueError(problem if first else "the file is empty")


def _azure(first: str, lines: _Lines) -> Iterator[Row]:
    import clevercsv

    header = _header(first, lines)
    # By the header alone, since commas within the numbers below would pass for separators.
    found = clevercsv.Detector().detect(header[:1000], delimiters=list(",;\t|"))
    delimiter = found.delimiter if found else None
    table = clevercsv.reader(itertools.chain([header], lines), delimiter=delimiter or ",", quotechar='"')
    names, times = list(map(_letters, next(table))), Times()
    if wrong := [name for name in _AZURE_COLUMNS if names.count(name) != 1]:
        raise ValueError(f"{'no' if wrong[0] not in names else 'more than one'} column is headed {wrong[0]}")
    columns, width = [names.index(name) for name in _AZURE_COLUMNS], len(names)
    for cells in table:
        if len(cells) <= max(columns) or any(cell.strip() for cell in cells[width:]):
            raise ValueError(f"{len(cells)} cells under {width} headings")
        at, *lengths = (cells[column].strip().strip('"') for column in columns)
        prompt_tokens, output_tokens = map(_length, lengths)
        if max(prompt_tokens, output_tokens) > units.MAX_TOKENS:
            raise ValueError(f"a length is over {units.MAX_TOKENS:,} tokens")
        yield Row(times.read(at), prompt_tokens, output_tokens, [])
