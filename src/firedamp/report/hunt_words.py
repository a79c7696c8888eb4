"""Words for what a hunt did and found, which the terminal and every report share."""

from collections.abc import Iterator

from firedamp.judge.stats.wilson import wilson
from firedamp.record.hunt import HuntFinding, Rates
from firedamp.record.summary import HuntResult


def listed(items: list[str]) -> str:
    return " and ".join(items) if len(items) < 3 else f"{', '.join(items[:-1])}, and {items[-1]}"


def rates(found: Rates) -> str:
    low, high = wilson(found.played.hits, found.played.plays)
    words = f"{found.played} plays ({low:.0%} to {high:.0%}, at 95%)"
    if found.one_at_a_time.plays:
        words += f", against {found.one_at_a_time} with its requests sent one at a time"
    return f"{words}, and {found.unshared} with nothing shared either" if found.unshared.plays else words


def needs(found: HuntFinding) -> str:
    features = listed(list(found.needs.values())) or "only plain requests"
    return f"It needs {features}." if found.is_minimal else f"It has {features}, of which not all may be needed."


def finding(found: HuntFinding) -> str:
    if not found.rates.played.hits:
        return f"{found.symptom} in {found.first_request} did not come back in replays. Its episode: {found.files[0]}"
    shrunk = f", shrunk from {found.first_events}" if found.first_events > found.episode.size else ""
    again = f" {found.sightings:,} episodes are put down to it." if found.sightings > 1 else ""
    return (
        f"{found.symptom} in {rates(found.rates)}. {needs(found)} That is {found.episode.size} event(s){shrunk}."
        f"{again} Files: {', '.join(found.files)}"
    )


def lines(hunt: HuntResult) -> Iterator[tuple[str, str]]:
    if hunt.episodes:
        dismissed = f"; {hunt.dismissed:,} suspect(s) were replayed and dismissed" if hunt.dismissed else ""
        yield "Hunt", f"{hunt.episodes:,} episodes of {hunt.requests:,} requests in all{dismissed}"
        yield "Reached", ", ".join(f"{name} ({count:,})" for name, count in hunt.situations.items() if count)
    for number, found in enumerate(hunt.findings, 1):
        yield f"Finding {number}", finding(found)
