"""Reads the Retry-After header."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime


def retry_after_s(value: str, server_date: str, now: datetime | None) -> float | None:
    """Returns the seconds to wait. A date counts from the server's own Date header, since our clocks may differ."""
    if seconds := re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value.strip()):
        return float(seconds[0])
    until, since = _date(value), _date(server_date) or now
    return max(0.0, (until - since).total_seconds()) if until and since else None


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
