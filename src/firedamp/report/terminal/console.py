"""Prints results and progress, and wraps results to at most 100 columns."""

import os
import re
from collections.abc import Iterable, Iterator

from rich.cells import cell_len, chop_cells
from rich.console import Console, RenderableType
from rich.text import Text

_MOST_COLUMNS = 100
_INDENT = "    "  # of a wrapped line's later rows, and of nothing else
# A command in backticks is one word, and so is a request with its tenant, like "r6 (acme)".
_WORD = re.compile(r"(?:`[^`]*`|\S)+(?: \(\w+\)\S*)?")


class _Console(Console):
    """A console that outlives its reader, so that `| head` neither ends a run nor changes its exit status."""

    def _check_buffer(self) -> None:
        try:
            super()._check_buffer()
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(*, stderr: bool = False) -> Console:
    """Makes a console that reads no markup in what it prints."""
    return _Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def unbroken(line: Text) -> Text:
    """Marks a line that is never wrapped, since it holds a path or a command that the user may copy."""
    line.no_wrap = True
    return line


def print_result(*forms: Iterable[RenderableType]) -> None:
    """Prints lines and tables to standard output, within 100 columns, or fewer if the terminal or $COLUMNS has.

    Given several forms, from the fullest, it prints the first that fits on a terminal's screen, if any does.
    """
    out = console()
    out.width = min(out.width, _MOST_COLUMNS) if out.is_terminal or "COLUMNS" in os.environ else _MOST_COLUMNS
    listed = [list(parts) for parts in forms]
    _print(out, next((parts for parts in listed if not out.is_terminal or _height(out, parts) < out.height), listed[0]))


def _print(out: Console, parts: list[RenderableType]) -> None:
    for part in parts:
        if isinstance(part, Text):
            out.print(part if part.no_wrap else _wrapped(part, out.width), soft_wrap=True)
        else:
            out.print(part)


def _height(out: Console, parts: list[RenderableType]) -> int:
    with out.capture() as captured:
        _print(out, parts)
    return captured.get().count("\n")


def _wrapped(line: Text, width: int) -> Text:
    """Wraps a line with a hanging indent. Rich's own wrapping has none, and breaks paths and commands."""
    text, starts = line.plain, [0]
    for start, end in _words(text, max(width - len(_INDENT), 2)):
        room = width - len(_INDENT) if starts[-1] else width
        if cell_len(text[starts[-1] : end]) > room and text[starts[-1] : start].strip():
            starts.append(start)
    rows = line.divide(starts[1:])
    for row in rows:
        row.rstrip()
    return Text(f"\n{_INDENT}").join(rows)


def _words(text: str, width: int) -> Iterator[tuple[int, int]]:
    """Yields where each word starts and ends. One wider than a row is cut up, unless it is a path or a command."""
    for word in _WORD.finditer(text):
        start = word.start()
        for piece in [word[0]] if {"/", "`"} & set(word[0]) else chop_cells(word[0], width):
            yield start, (start := start + len(piece))
