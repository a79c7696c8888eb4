"""Writes the three files that are made to be passed around. None of them may cost a run its verdict."""

import contextlib
import logging
from collections.abc import Callable, Mapping

from firedamp.record.store import Location, write_whole
from firedamp.report.junit import junit
from firedamp.report.markdown import markdown
from firedamp.report.words import Result
from firedamp.spec.text import plain

_log = logging.getLogger(__name__)


def write_reports(folder: Location, result: Result, labels: Mapping[str, str], page: Callable[[], str]) -> None:
    writers = {"junit.xml": lambda: junit(result, labels), "summary.md": lambda: markdown(result, labels)}
    for name, text in (writers | {"report.html": page}).items():
        try:
            write_whole(folder / name, text().encode())
        except Exception as error:
            _log.warning(plain(f"Warning: {folder / name} was not written: {type(error).__name__}: {error}"))
            with contextlib.suppress(OSError):
                (folder / name).unlink()  # an earlier one may give another verdict
