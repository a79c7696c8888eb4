"""Durations, token counts and shares, read as people type them.

Each reader raises ValueError with a message for the user. The `Annotated` types at the end tell the file loader which
reader a field takes.
"""

import math
import re
from decimal import Decimal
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
        raise ValueError(f"{text!r} is not a duration; {_spelling(text, '90s, 5m or 1h30m')}")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def count(text: str) -> int:
    """`1048576`, `1,048,576` or `1_048_576`."""
    plain = text.strip()
    if not re.fullmatch(r"\d{1,18}|\d{1,3}(?:[,_'\s]\d{3}){1,5}", plain):
        raise ValueError(f"{text!r} is not a whole number")
    return int(re.sub(r"\D", "", plain))


def scaled_count(text: str) -> int:
    """A count of anything but tokens: `1,000`, `1k` or `2.5M`. Here k is 1,000; `5m` is refused, as a duration."""
    if (value := _scaled(text)) is not None and value == int(value):
        return int(value)
    try:
        return count(text)
    except ValueError as error:
        raise ValueError(f"{error}; write it like 1000, 1,000 or 1k") from None


def _scaled(text: str) -> Decimal | None:
    """`1.500k` is left out, since its point may group thousands."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,2})?)\s*([kKM])", text.strip())
    return Decimal(found[1]) * (10**6 if found[2] == "M" else 10**3) if found else None


def _spelling(text: str, otherwise: str) -> str:
    """Advises how to write a number that has a comma in it. `1,500` has two readings, and gets both."""
    found = re.fullmatch(r"(\d{1,18}(?:,\d{1,18}){1,5})([^,.]{0,30})", text.strip())
    if not found:
        return f"write it like {otherwise}"
    digits, unit = found.groups()
    readings = [digits.replace(",", "")] if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", digits) else []
    if digits.count(",") == 1:
        readings.append(digits.replace(",", ".").rstrip("0").rstrip("."))
    return f"write {' or '.join(reading + unit for reading in readings)}" if readings else f"write it like {otherwise}"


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
    """`2`, `0.5` or `1.5k`, where k is 1,000."""
    return _number(text, text, "2 or 0.5")


def _number(digits: str, text: str, examples: str) -> float:
    """Reads `digits`, which is `text` without its unit."""
    try:
        value = float(_scaled(digits) or digits)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a number; {_spelling(text, examples)}")
    return value


def money(text: str) -> float:
    """`2.50` or `$2.50`. Every price is in one currency, which Firedamp never names."""
    return _number(text.strip().strip("$€£¥ "), text, "2.50")


def share(text: str) -> float:
    """`0.25` or `25%`."""
    plain = text.strip()
    return _number(plain.removesuffix("%"), text, "0.25 or 25%") / (100 if plain.endswith("%") else 1)


def share_of_whole(text: str) -> float:
    """A share of at most 100%. A bare `99` is refused, since a bare `1` or `0.5` is no percentage."""
    if (value := share(text)) > 1:
        meant = f"{value:.10g}% or {value / 100:.10g}" if value <= 100 and "%" not in text else "it like 25% or 0.25"
        raise ValueError(f"{text!r} is too much: a share can be at most 100%; write {meant}")
    return value


def share_under_whole(text: str) -> float:
    if (value := share_of_whole(text)) == 1:
        raise ValueError(f"{text!r} means all, and this share must be under 100%; write it like 1% or 0.01")
    return value


def factor(text: str) -> float:
    """`2`, `2x` or `200%`."""
    return share(text.strip().lower().removesuffix("x"))


def rate_per_s(text: str) -> float:
    """`2`, `2/s` or `30/min`."""
    amount, _, per = text.partition("/")
    seconds = _SECONDS_IN.get(per.strip().lower() or "s")
    if seconds is None:
        raise ValueError(f"{text!r} is not a rate; write it like 2, 2/s or 30/min")
    return _number(amount, text, "2, 0.5/s or 30/min") / seconds


def boolean(text: str) -> bool:
    plain = text.strip().lower()
    if plain not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"{text!r} is neither true nor false")
    return plain in ("true", "yes", "on")


class TokenAmount(NamedTuple):
    """A number of tokens, or a share of one of the target's limits."""

    value: float
    of: Literal["context", "pool", "limit"] | None = None


def amount(text: str) -> TokenAmount:
    """`128k`, or `90% of context`, `pool` or `limit`."""
    relative = re.fullmatch(rf"({_NUMBER})\s*%\s*(?:of\s+)?(?:the\s+)?(context|pool|limit)", text.strip().lower())
    if relative is None and "%" in text and "," in text:
        raise ValueError(f"{text!r} is not a share; {_spelling(text, '0.5% of context')}")
    if relative is None and "%" in text:
        raise ValueError(f"{text!r} must say of what: '90% of context', '90% of pool' or '90% of limit'")
    found = TokenAmount(float(relative[1]) / 100, relative[2]) if relative else TokenAmount(tokens(text))  # type: ignore[arg-type]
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
Share = Annotated[float, Meta(ge=0, le=1, extra={"read": share_of_whole})]
Weight = Annotated[float, Meta(gt=0, extra={"read": share})]
Rate = Annotated[float, Meta(ge=0, extra={"read": rate_per_s})]
AmountText = Annotated[str, Meta(extra={"read": amount_text})]
MomentText = Annotated[str, Meta(extra={"read": moment_text})]
Name = Annotated[str, Meta(min_length=1, max_length=200)]
