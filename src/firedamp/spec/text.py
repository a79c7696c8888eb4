"""Formats numbers and untrusted text for people to read."""

import math


def plain(text: str) -> str:
    """Escapes what is not printable, since a server's words may hold a terminal's escape sequences."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    if value == 0:
        return "0 s"
    if value < 1:
        return f"{value * 1000:.0f} ms"
    if value < 120:
        return f"{value:.1f} s"
    return f"{value / 60:.0f} min" if value < 7200 else f"{value / 3600:.1f} h"


def precise_s(value: float | None) -> str:
    """Formats a time to three digits, as figures of latency need."""
    if value is None:
        return "-"
    return f"{value * 1000:.{3 if value >= 0.001 else 2}g} ms" if value < 0.9995 else f"{amount(value)} s"


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def percent_up(share: float) -> str:
    """Formats a share to two digits, rounded up, as a bound must be."""
    places = 1 - math.floor(math.log10(100 * share))
    return f"{math.ceil(100 * share * 10**places - 1e-9) / 10**places:.{max(places, 0)}f}%"
