"""Proposes simpler forms of an episode: with fewer events, fewer features, shorter prompts, and less at once."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from msgspec.structs import replace

from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.spec.episode import Episode, Event, Request
from firedamp.traffic.episodes import least_prompt_tokens

_OPTIONS = ["choices", "logprobs", "stop", "slow_reader", "tools", "api", "model", "adapter", "tenant", "stream"]
_OPTIONS += ["padded", "output_tokens", "prefix", "asks_about"]
_PLAIN = Request()
_SHORTEST_PREFIX_TOKENS = 64
_WORTH_SHORTENING = 1.25

Step = Callable[[Episode], Episode]


def without(episode: Episode, names: Collection[str], geometry: Geometry) -> Episode | None:
    """Removes requests. What waited for one now waits for its anchor, and for as long as it would have taken."""
    sends, requests = episode.sends, episode.requests
    cancels = {event.cancel: event for event in reversed(episode.events) if event.cancel}

    def moment(event: Event) -> dict[str, Any]:
        after, stage, wait_s = event.anchor, event.stage, event.wait_s
        while after in names:
            request, cancel = requests[after or ""], cancels.get(after or "")
            if stage == "ended" and cancel:
                after, stage, wait_s = cancel.anchor, cancel.stage, wait_s + cancel.wait_s
                stage = "answering" if stage == "ended" and after == cancel.cancel else stage
                continue
            if stage != "sent":
                wait_s += geometry.prefill_s(request.prompt_tokens)
            if stage == "ended":
                wait_s += geometry.decode_s(request.output_tokens)
            send = sends[after or ""]
            after, stage, wait_s = send.after, send.stage, wait_s + send.wait_s
        return {"after": None if after == event.cancel else after, "stage": stage, "wait_s": round(wait_s, 3)}

    events: list[Event] = []
    heirs: dict[str, str] = {}  # by the first of some alike requests: the earliest of them that is kept
    for event in (each for each in episode.events if (each.send or each.cancel) not in names):
        event = replace(event, **moment(event))
        if name := event.send:
            heir = heirs.setdefault(episode.first_sent(name), name)
            same: dict[str, Any] = {"retry_of": None, "request": requests[name]} if heir == name else {"retry_of": heir}
            event = replace(event, **same)
        events.append(event)
    if not events:
        return None
    idle_s = 0.0 if episode.fault else min(event.wait_s for event in events if not event.anchor)
    return episode.with_events(e if e.anchor else replace(e, wait_s=round(e.wait_s - idle_s, 3)) for e in events)


def _with_requests(episode: Episode, changed: Callable[[str, Request], Request], **more: Any) -> Episode:
    events = [
        replace(event, request=changed(event.send, event.request)) if event.send and not event.retry_of else event
        for event in episode.events
    ]
    return episode.with_events(events, **more)


def _with_event(episode: Episode, name: str, **changes: Any) -> Episode:
    return episode.with_events(replace(event, **changes) if event.send == name else event for event in episode.events)


class Simpler:
    """Lists steps to try. Each is a function of the episode, since that changes as earlier steps are taken."""

    def __init__(self, manifest: Manifest, geometry: Geometry) -> None:
        self._manifest, self._geometry = manifest, geometry
        self._page = geometry.page_tokens or 1

    def removals(self, episode: Episode, victims: Collection[str]) -> Iterator[Step]:
        """Halves first, as in delta debugging, and then single requests, cancels and the fault."""
        others = [name for name in episode.sends if name not in victims]
        size = len(others)
        while size > 1:
            for first in reversed(range(0, len(others), size)):
                yield self._removing(others[first : first + size])
            size = (size + 1) // 2
        for name in [*reversed(others), *victims]:
            yield self._removing([name])
        for name in episode.cancelled:
            yield lambda now, name=name: now.with_events(e for e in now.events if e.cancel != name)  # type: ignore[misc]
        yield lambda now: replace(now, fault=None)

    def _removing(self, names: list[str]) -> Step:
        return lambda now: without(now, [name for name in names if name in now.sends], self._geometry) or now

    def options(self, episode: Episode) -> Iterator[Step]:
        """Drops all features at once, then each from all requests, and then each from one."""
        yield self._dropping(_OPTIONS[:-2], episode.sends)
        for option in _OPTIONS:
            yield self._dropping([option], episode.sends)
        for name in episode.sends:
            yield from (self._dropping([option], [name]) for option in _OPTIONS)
            yield lambda now, name=name: _with_event(now, name, retry_of=None, request=now.requests[name])  # type: ignore[misc]

    @staticmethod
    def _dropping(options: Collection[str], names: Collection[str]) -> Step:
        plain = {option: getattr(_PLAIN, option) for option in options}
        return lambda now: _with_requests(now, lambda name, each: replace(each, **plain) if name in names else each)

    def lengths(self, episode: Episode) -> Iterator[Step]:
        """Tries each length at its least, or else an eighth or half, and then away from a page's edge."""
        yield lambda now: self.shortened(now, now.sends, 0.0, keeps_offset=False)
        for prefix in episode.prefixes:
            for share, keeps_offset in (0.0, False), (0.0, True), (0.125, True), (0.5, True), (1.0, False):
                yield lambda now, p=prefix, s=share, k=keeps_offset: self._with_prefix_cut(now, p, s, k)  # type: ignore[misc]
        for name in episode.sends:
            for share, keeps_offset in (0.0, False), (0.0, True), (0.125, True), (0.5, True), (1.0, False):
                yield lambda now, n=name, s=share, k=keeps_offset: self.shortened(now, [n], s, keeps_offset=k)  # type: ignore[misc]

    def _length(self, tokens: int, least: int, share: float, keeps_offset: bool) -> int:
        """Returns about that share of a length, at the same place in its page or else in the middle of one."""
        wanted, offset = max(least, round(share * tokens)), tokens % self._page if keeps_offset else self._page // 2
        if tokens <= _WORTH_SHORTENING * wanted and offset == tokens % self._page:
            return tokens
        length = wanted + (offset - wanted) % self._page
        return length - self._page if length > tokens and length - self._page >= least else length

    def shortened(self, episode: Episode, names: Collection[str], share: float, *, keeps_offset: bool) -> Episode:
        def shorter(name: str, request: Request) -> Request:
            least = least_prompt_tokens(self._manifest, request, episode.prefixes.get(request.prefix or "", 0))
            tokens = self._length(request.prompt_tokens, least, share, keeps_offset)
            return replace(request, prompt_tokens=tokens) if name in names else request

        return self._retimed(episode, _with_requests(episode, shorter))

    def _with_prefix_cut(self, episode: Episode, prefix: str, share: float, keeps_offset: bool) -> Episode:
        if not (before := episode.prefixes.get(prefix)):
            return episode
        tokens = self._length(before, _SHORTEST_PREFIX_TOKENS, share, keeps_offset)
        return replace(episode, prefixes=episode.prefixes | {prefix: tokens})

    def _retimed(self, before: Episode, after: Episode) -> Episode:
        """Keeps whatever fell within a prefill at the same share of it."""
        old, new, prefill_s = before.requests, after.requests, self._geometry.prefill_s

        def moved(event: Event) -> Event:
            if not (event.anchor and event.stage == "sent"):
                return event
            was_s, is_s = (prefill_s(requests[event.anchor].prompt_tokens) for requests in (old, new))
            return replace(event, wait_s=round(event.wait_s + (is_s - was_s) * min(1.0, event.wait_s / was_s), 3))

        return after.with_events(map(moved, after.events))

    def orders(self, episode: Episode) -> Iterator[Step]:
        """Sends all in turn, or one request only once another has ended, or with no wait."""
        yield Episode.one_at_a_time
        for name, event in episode.sends.items():
            if event.after:
                yield lambda now, name=name: _with_event(now, name, stage="ended", wait_s=0.0)  # type: ignore[misc]
                yield lambda now, name=name: _with_event(now, name, wait_s=0.0)  # type: ignore[misc]
