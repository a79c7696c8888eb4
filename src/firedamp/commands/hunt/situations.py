"""The situations that an episode can be seen to reach, from its replies and from the target's metrics."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from firedamp.record.hunt import Geometry
from firedamp.record.rows import Record
from firedamp.runner.episodes.player import Play

_TEMPLATE_TOKENS = 64
_WHOLE_SHARE = 0.9
_OUTLYING = 10  # times as long as all of its play's prefills take in turn, on the idle target
_FULL_POOL = 0.9
_OF_METRICS = {"preemption": "a preemption", "eviction": "an eviction by the metrics", "queue": "a queue"}
_A_FULL_POOL = "a full pool"


class Seen(NamedTuple):
    """One request of a play, and those sent before it that have its prefix."""

    record: Record
    sharers: list[Record]
    outlying_s: float

    @property
    def hit_share(self) -> float:
        cached = self.record.server_cached_tokens or 0
        return cached / self.record.prompt_tokens if cached >= _TEMPLATE_TOKENS else 0.0

    @property
    def is_answered(self) -> bool:
        return bool(self.record.finish_reason and not self.record.refusal)

    def sharers_that(self, holds: Callable[[Record], object]) -> bool:
        return self.is_answered and any(map(holds, self.sharers))

    def began_before_the_answer_to(self, other: Record) -> bool:
        return self.record.sent_s < other.sent_s + (other.first_token_s or other.total_s or 0)

    @property
    def was_evicted(self) -> bool:
        """Its prefix was long enough to count, had been answered for the same sender, and was no longer there."""
        mine = self.record
        return mine.server_cached_tokens == 0 and self.sharers_that(
            lambda other: (
                other.finish_reason
                and mine.parts[0].blocks
                and not self.began_before_the_answer_to(other)
                and all(
                    getattr(mine, f) == getattr(other, f) for f in ("tenant", "model", "adapter", "replica", "tools")
                )
            )
        )

    @property
    def is_outlier(self) -> bool:
        return self.record.stream and (self.record.first_token_s or 0) > self.outlying_s


# Each with the feature without which it can't be reached.
_OF_REPLIES: dict[str, tuple[str | None, Callable[[Seen], object]]] = {
    "a refusal for length": ("pool edges", lambda seen: seen.record.refusal == "length"),
    "a refusal for load": (None, lambda seen: seen.record.refusal in ("overload", "rate_limit")),
    "a partial cache hit": (None, lambda seen: 0 < seen.hit_share < _WHOLE_SHARE),
    "a whole cache hit": (None, lambda seen: seen.hit_share >= _WHOLE_SHARE),
    "a prefix in two prefills at once": (None, lambda seen: seen.sharers_that(seen.began_before_the_answer_to)),
    "the prefix of a cancelled prefill": (None, lambda seen: seen.sharers_that(lambda o: o.hung_up_in == "prefill")),
    "an evicted prefix": (None, lambda seen: seen.was_evicted),
    "a cancel in upload": (None, lambda seen: seen.record.hung_up_in == "upload"),
    "a cancel in prefill": (None, lambda seen: seen.record.hung_up_in == "prefill"),
    "a cancel in decode": (None, lambda seen: seen.record.hung_up_in == "decode"),
    "an answered retry": (None, lambda seen: seen.is_answered and seen.record.twin is not None),
    "a slow reader": (None, lambda seen: seen.is_answered and seen.record.manner == "slow_reader"),
    "several choices": (None, lambda seen: seen.is_answered and seen.record.choices),
    "log-probabilities": (None, lambda seen: seen.is_answered and seen.record.logprobs),
    "a stop string": (None, lambda seen: seen.record.stop and seen.record.finish_reason == "stop"),
    "tools": ("tools", lambda seen: seen.is_answered and seen.record.tools),
    "another API": ("APIs", lambda seen: seen.is_answered and seen.record.endpoint),
    "another model": ("models", lambda seen: seen.is_answered and (seen.record.model or seen.record.adapter)),
    "an outlying latency": (None, lambda seen: seen.is_outlier),
    "a fault": ("fault", lambda seen: seen.record.faults),
}


def possible(features: Iterable[str]) -> list[str]:
    of_replies = [name for name, (feature, _) in _OF_REPLIES.items() if feature in (None, *features)]
    return [*of_replies, *_OF_METRICS.values(), _A_FULL_POOL]


def of_metrics(strains: Iterable[str], kv_use: Iterable[float]) -> set[str]:
    return {_OF_METRICS[strain] for strain in strains} | {_A_FULL_POOL for use in kv_use if use >= _FULL_POOL}


def of_replies(play: Play, geometry: Geometry) -> set[str]:
    return {name for seen in _each(play, geometry) for name, (_, holds) in _OF_REPLIES.items() if holds(seen)}


def _each(play: Play, geometry: Geometry) -> Iterator[Seen]:
    records = sorted(play.records.values(), key=lambda record: record.sent_s)
    outlying_s = _OUTLYING * sum(geometry.prefill_s(record.prompt_tokens) for record in records)
    for at, record in enumerate(records):
        yield Seen(
            record, [other for other in records[:at] if record.parts and other.parts == record.parts], outlying_s
        )
