"""Reads Azure's LLM inference traces: CSV, as published or as a spreadsheet saves it."""

import itertools
import re
from collections.abc import Iterator

from firedamp.spec import units
from firedamp.traffic.traces.formats import Lines, Row, register_trace_format
from firedamp.traffic.traces.times import Times

_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")


class Azure:
    name = "azure"
    description = "Azure's (CSV with TIMESTAMP, ContextTokens, GeneratedTokens)"

    def recognises(self, head: list[str]) -> bool:
        """Takes a header that lacks one column too, so that the error can name it."""
        return any(len(_missing_columns(line)) <= 1 for line in head)

    def rows(self, lines: Lines) -> Iterator[Row]:
        import clevercsv  # too slow an import for every driver

        best = min(lines.head, key=lambda line: len(_missing_columns(line)))
        header = next(line for line in lines if line == best)
        if missing := _missing_columns(header):
            raise ValueError(f"no column is headed {missing[0]}")
        # By the header alone, since commas within the numbers below would pass for separators.
        found = clevercsv.Detector().detect(header[:1000], delimiters=list(",;\t|"))
        delimiter = found.delimiter if found else None
        table = clevercsv.reader(itertools.chain([header], lines), delimiter=delimiter or ",", quotechar='"')
        names, times = list(map(_letters, next(table))), Times()
        if wrong := [name for name in _COLUMNS if names.count(name) != 1]:
            raise ValueError(f"{'no' if wrong[0] not in names else 'more than one'} column is headed {wrong[0]}")
        columns, width = [names.index(name) for name in _COLUMNS], len(names)
        for cells in table:
            if len(cells) <= max(columns) or any(cell.strip() for cell in cells[width:]):
                raise ValueError(f"{len(cells)} cells under {width} headings")
            at, *lengths = (cells[column].strip().strip('"') for column in columns)
            prompt_tokens, output_tokens = map(_length, lengths)
            if max(prompt_tokens, output_tokens) > units.MAX_TOKENS:
                raise ValueError(f"a length is over {units.MAX_TOKENS:,} tokens")
            yield Row(times.read(at), prompt_tokens, output_tokens, [])


def _letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.lower())


def _missing_columns(line: str) -> list[str]:
    return [name for name in _COLUMNS if name not in _letters(line)]


def _length(cell: str) -> int:
    """Reads a count of tokens. A spreadsheet may add decimals, or an exponent, which must have rounded nothing away."""
    if found := re.fullmatch(r"(\d)[.,](\d{1,9})E\+(\d\d)", cell, re.IGNORECASE):
        digits, places = found[1] + found[2], int(found[3]) + 1
        if len(digits) >= places and not digits[places:].strip("0"):
            return int(digits[:places])
    return units.count(re.sub(r"[.,]00?$", "", cell))


register_trace_format(Azure())
