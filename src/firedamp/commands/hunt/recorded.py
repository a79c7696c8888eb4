"""Makes an episode of requests that were recorded, with their lengths, prefixes, times and cancels."""

from collections import Counter
from collections.abc import Hashable, Iterator

from msgspec.structs import replace

from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record
from firedamp.spec.episode import Episode, EpisodeFault, Event, Request, Spot
from firedamp.traffic import costs
from firedamp.traffic.episodes import STOPS

_QUESTION_TOKENS = 300  # with the few lines of its own that a request of an episode has
_LONGEST_PAUSE_S = 0.5  # in which nothing was in flight


def _shared_text(records: list[Record], manifest: Manifest) -> dict[int, tuple[Hashable, float]]:
    """Returns, by request, the longest opening that it has in common with another, and its length."""

    def openings(record: Record) -> Iterator[tuple[Hashable, float]]:
        known = manifest.of_model(record.model).costs
        for count in range(1, len(record.parts) + 1):
            yield tuple(record.parts[:count]), costs.of_parts(known, record.parts[:count])
        if record.twin is None:
            yield (*record.parts, record.document), record.prompt_tokens - _QUESTION_TOKENS

    users = Counter(key for record in records for key, _ in openings(record))
    return {r.number: (key, tokens) for r in records for key, tokens in openings(r) if users[key] > 1 and tokens >= 1}


def _spot(record: Record, prefix_tokens: float) -> Spot:
    places: dict[Spot, float] = {"start": 0, "middle": record.prompt_tokens / 2, "end": record.prompt_tokens}
    places |= {"prefix-end": prefix_tokens - 1, "after-prefix": prefix_tokens + 1} if prefix_tokens else {}
    places["chunk-edge"] = 1 << record.prompt_tokens.bit_length() - 1
    return min(places, key=lambda spot: abs(places[spot] - (record.asked_at or 0)))


def _request(record: Record, prefix: str | None, prefix_tokens: float, manifest: Manifest) -> Request:
    return Request(
        **{name: getattr(record, name) for name in ("tenant", "model", "adapter", "stream", "tools")},
        api=record.endpoint,
        prefix=prefix,
        prompt_tokens=record.prompt_tokens,
        output_tokens=max(1, record.output_tokens - manifest.of_model(record.model).reasoning_allowance),
        asks_about=_spot(record, prefix_tokens),
        padded=bool(record.padding),
        choices=record.choices or 1,
        logprobs=record.logprobs or 0,
        stop=next((name for name, strings in STOPS.items() if strings == record.stop), None),
        slow_reader=record.manner == "slow_reader",
    )


def _moment(record: Record, earlier: list[Record]) -> Event:
    """Times a send from the last thing that happened before it."""
    stages = [(each.sent_s, "sent", each) for each in earlier] + [(each.ended_s, "ended", each) for each in earlier]
    before = [stage for stage in stages if stage[0] <= record.sent_s]
    if not before:
        return Event(send=record.request_id)
    at_s, stage, anchor = max(before, key=lambda stage: stage[0])
    is_idle = all(each.ended_s <= record.sent_s for each in earlier)
    wait_s = round(min(record.sent_s - at_s, _LONGEST_PAUSE_S) if is_idle else record.sent_s - at_s, 3)
    return Event(send=record.request_id, after=anchor.request_id, stage=stage, wait_s=wait_s)  # type: ignore[arg-type]


def cancel_of(record: Record, name: str) -> Event:
    total_s = record.total_s or 0.0
    if record.first_token_s and record.stream:
        wait_s = max(0.0, total_s - record.connect_s - record.first_token_s)
        return Event(cancel=name, stage="answering", wait_s=round(wait_s, 3))
    return Event(cancel=name, wait_s=round(total_s, 3), in_upload=record.manner == "stalled_upload")


def episode_of(
    records: list[Record], manifest: Manifest, geometry: Geometry, fault: EpisodeFault | None = None
) -> Episode:
    records = sorted(records, key=lambda record: record.sent_s)
    shared, names = _shared_text(records, manifest), dict[Hashable, str]()
    events, prefixes, sent = [], {}, {record.number: record.request_id for record in records}
    for at, record in enumerate(records):
        key, tokens = shared.get(record.number, (None, 0.0))
        prefix = names.setdefault(key, f"p{len(names) + 1}") if key else None
        if prefix:
            prefixes[prefix] = round(tokens) + geometry.opening_tokens
        if record.twin in sent:
            events.append(replace(_moment(record, records[:at]), retry_of=sent[record.twin or 0]))
        else:
            events.append(replace(_moment(record, records[:at]), request=_request(record, prefix, tokens, manifest)))
        if record.ending == "cancelled" or record.manner == "stalled_upload":
            events.append(cancel_of(record, record.request_id))
    one_replica = all(record.session is not None for record in records) or len({r.replica for r in records}) == 1
    return Episode(events=events, prefixes=prefixes, one_replica=one_replica, fault=fault)
