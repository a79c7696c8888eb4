"""Durations, token counts and shares, read as people type them.

Each reader raises ValueError with a message for the user. The `Annotated` types at the end tell the file loader which
reader a field takes.
"""

import math
import re
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

MAX_TOKENS = 1 << 26
_MOST_CHARS = 100
_NUMBER = r"(?:\d++(?:\.\d*+)?|\.\d++)"
_SECONDS_IN = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
    }.items()
    for name in names.split()
}


def duration_s(text: str) -> float:
    """`90`, `90s`, `1h30m` or `2 min`."""
    plain = text.strip().lower()[:_MOST_CHARS]
    if re.fullmatch(_NUMBER, plain):
        plain += "s"
    parts = re.findall(rf"({_NUMBER})\s*([a-z]+)\s*", plain)
    whole = re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", plain) and len(text.strip()) < _MOST_CHARS
    if not whole or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 5m or 1h30m")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def count(text: str) -> int:
    """`1048576`, `1,048,576` or `1_048_576`."""
    plain = text.strip()
    if not re.fullmatch(r"\d{1,18}|\d{1,3}(?:[,_'\s]\d{3}){1,5}", plain):
        raise ValueError(f"{text!r} is not a whole number")
    return int(re.sub(r"\D", "", plain))


def tokens(text: str) -> int:
    """A count, `128k` or `1M`. As in the names of context windows, k is 1,024 and M is 1,048,576."""
    plain = text.strip().lower().removesuffix("tokens").strip()
    if scaled := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([km])", plain):
        return round(float(scaled[1]) * (1 << 10 if scaled[2] == "k" else 1 << 20))
    try:
        return count(plain)
    except ValueError:
        raise ValueError(f"{text!r} is not a number of tokens; write it like 4096, 128k or 1,048,576") from None


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a number; write it like 2 or 0.5")
    return value


def share(text: str) -> float:
    """`0.25` or `25%`."""
    plain = text.strip()
    return number(plain[:-1]) / 100 if plain.endswith("%") else number(plain)


def factor(text: str) -> float:
    """`2`, `2x` or `200%`."""
    return share(text.strip().lower().removesuffix("x"))


def rate_per_s(text: str) -> float:
    """`2`, `2/s` or `30/min`."""
    amount, _, per = text.partition("/")
    seconds = _SECONDS_IN.get(per.strip().lower() or "s")
    if seconds is None:
        raise ValueError(f"{text!r} is not a rate; write it like 2, 2/s or 30/min")
    return number(amount) / seconds


def boolean(text: str) -> bool:
    plain = text.strip().lower()
    if plain not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"{text!r} is neither true nor false")
    return plain in ("true", "yes", "on")


class Amount(NamedTuple):
    """A number of tokens, or a share of one of the target's limits."""

    value: float
    of: Literal["context", "pool", "limit"] | None = None


def amount(text: str) -> Amount:
    """`128k`, or `90% of context`, `pool` or `limit`."""
    relative = re.fullmatch(rf"({_NUMBER})\s*%\s*(?:of\s+)?(?:the\s+)?(context|pool|limit)", text.strip().lower())
    if relative is None and "%" in text:
        raise ValueError(f"{text!r} must say of what: '90% of context', '90% of pool' or '90% of limit'")
    found = Amount(float(relative[1]) / 100, relative[2]) if relative else Amount(tokens(text))  # type: ignore[arg-type]
    if not 0 < found.value <= MAX_TOKENS:
        raise ValueError(f"{text!r} must be above zero and at most {MAX_TOKENS:,} tokens")
    return found


class Moment(NamedTuple):
    """A span of the workload: so many seconds, or a share of the whole."""

    value: float
    is_share: bool


def moment(text: str) -> Moment:
    if "%" not in text:
        return Moment(duration_s(text), False)
    if not 0 <= share(text) <= 1:
        raise ValueError(f"{text!r} must be between 0% and 100% of the workload")
    return Moment(share(text), True)


def amount_text(text: str) -> str:
    """Amounts and moments are checked when they are read, and resolved once the target and the scenario are known."""
    amount(text)
    return text


def moment_text(text: str) -> str:
    moment(text)
    return text


Seconds = Annotated[float, Meta(ge=0, extra={"read": duration_s})]
PositiveSeconds = Annotated[float, Meta(gt=0, extra={"read": duration_s})]
Tokens = Annotated[int, Meta(gt=0, extra={"read": tokens})]
Count = Annotated[int, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, le=1, extra={"read": share})]
Weight = Annotated[float, Meta(gt=0, extra={"read": share})]
Rate = Annotated[float, Meta(ge=0, extra={"read": rate_per_s})]
AmountText = Annotated[str, Meta(extra={"read": amount_text})]
MomentText = Annotated[str, Meta(extra={"read": moment_text})]
Name = Annotated[str, Meta(min_length=1, max_length=200)]
