"""Reads a trace's column of times, as its publisher or a spreadsheet has spelt them.

Only the gaps between them matter. So 01/02/2024 is read both with the day first and with the month first, and is an
error only once both readings are in order and give different gaps.
"""

import contextlib
import re
import warnings
from datetime import UTC, datetime

from dateutil import parser

_MOST_CHARS = 64
_AS_ISO = "format the column like 2024-02-01 18:15:46.680"
_YEAR_S = 364 * 86400
_NO_DATE = datetime(2000, 1, 1)


class Times:
    def __init__(self) -> None:
        self._first: dict[bool, datetime] | None = None  # by whether the day comes first, for each reading that holds
        self._last_s = 0.0

    def read(self, text: str) -> float:
        """Returns a time in seconds from the first that was read."""
        readings = _readings(text)
        if self._first is None:
            self._first = readings
        gaps = {way: (readings[way] - first).total_seconds() for way, first in self._first.items() if way in readings}
        if not (in_order := {way: gap for way, gap in gaps.items() if gap >= self._last_s}):
            lost_hour = f", unless it has lost its hour: then {_AS_ISO}" * (text.count(":") == 1)
            raise ValueError(f"its time is before that of the row above; sort the trace by time{lost_hour}")
        if len(set(in_order.values())) > 1:
            raise ValueError(f"{text!r} may have the day or the month first; {_AS_ISO}")
        self._first = {way: self._first[way] for way in in_order}
        at_s = next(iter(in_order.values()))
        if at_s - self._last_s >= _YEAR_S:  # as from 23/11/16 to 23/11/17
            raise ValueError(f"{text!r} reads as a year or more after the row above; {_AS_ISO}")
        self._last_s = at_s
        return self._last_s


def _readings(text: str) -> dict[bool, datetime]:
    if re.fullmatch(r"\d\d:\d\d[.,]\d+", text):  # Excel's own format for a time with a fraction
        text = f"0:{text}"
    if len(text) > _MOST_CHARS or not re.search(r"\d:\d\d:\d\d", text):
        raise ValueError(f"{text[:_MOST_CHARS]!r} is not a time with seconds; {_AS_ISO}")
    readings = {}
    with contextlib.suppress(ValueError):
        readings = dict.fromkeys((False, True), datetime.fromisoformat(text))
    year_first = bool(re.match(r"\d{4}", text))
    for day_first in () if readings else (False, True):
        with contextlib.suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
            moment = parser.parse(text, default=_NO_DATE, dayfirst=day_first and not year_first)
            readings[day_first] = moment if moment.utcoffset() is not None else moment.replace(tzinfo=None)
    if not readings:
        raise ValueError(f"{text!r} is not a date and time; {_AS_ISO}")
    return {way: moment.replace(tzinfo=moment.tzinfo or UTC) for way, moment in readings.items()}
