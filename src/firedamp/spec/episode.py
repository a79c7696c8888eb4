"""An episode: a short, timed list of requests and cancellations, which may be played again and again.

An event waits for a stage of an earlier request, and not for a time on the clock. So "20 ms after its first token"
still holds on a target that is faster or slower.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from firedamp.spec.errors import suggestion
from firedamp.spec.roles import Role
from firedamp.spec.units import Count, Name, Seconds, Tokens

MOST_EVENTS = 500
# The symptoms that need a control. Any other is a kind of finding.
GARBLED_ANSWER, WRONG_ANSWER, ERROR = "garbled_answer", "wrong_answer", "error"
SHORT_PROMPT_TOKENS, SHORT_OUTPUT_TOKENS = 400, 72

Stage = Literal["sent", "answering", "ended"]
Stop = Literal["hit", "near-miss"]
Spot = Literal["start", "prefix-end", "after-prefix", "middle", "chunk-edge", "end"]


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one request of an episode is like. Its text is new each time that the episode is played."""

    tenant: Name | None = None  # the first, unless it is named
    model: str | None = None
    adapter: str | None = None
    api: str | None = None
    prefix: Name | None = None
    prompt_tokens: Tokens = SHORT_PROMPT_TOKENS  # with its prefix
    output_tokens: Tokens = SHORT_OUTPUT_TOKENS
    asks_about: Spot = "start"
    stream: bool = True
    padded: bool = True
    tools: bool = False
    choices: Annotated[int, Meta(gt=0, le=64)] = 1
    logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    stop: Stop | None = None
    slow_reader: bool = False


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    send: Name | None = None
    cancel: Name | None = None
    after: Name | None = None  # or else the wait counts from the start, or for a cancel from its request's stage
    stage: Stage = "sent"
    wait_s: Seconds = field(default=0.0, name="wait")
    request: Request = Request()
    retry_of: Name | None = None  # it has the very bytes of that request
    bystander: bool = False
    in_upload: bool = False  # of a cancel: its request's upload stands still half-way

    def __post_init__(self) -> None:
        if (self.send is None) == (self.cancel is None):
            raise ValueError("give exactly one of 'send' and 'cancel'")
        if self.cancel and (self.request != Request() or self.retry_of or self.bystander):
            raise ValueError("'request', 'retry_of' and 'bystander' belong to a send")
        if self.retry_of and self.request != Request():
            raise ValueError("a retry has the bytes of the request that it repeats, so it takes no 'request'")
        if self.in_upload and (self.send or self.after or self.stage != "sent"):
            raise ValueError("'in_upload' belongs to a cancel with no 'after' or 'stage'")
        if self.stage != "sent" and not self.anchor:
            raise ValueError("'stage' needs 'after'")

    @property
    def anchor(self) -> str | None:
        """The request whose stage it waits for."""
        return self.after or self.cancel


class EpisodeFault(Struct, frozen=True, omit_defaults=True):
    """One of the faults of the run's plan."""

    kind: Name
    role: Role | None = None
    at_s: Seconds = field(default=0.0, name="at")

    def __str__(self) -> str:
        return " ".join(filter(None, (self.kind, self.role)))


class Episode(Struct, frozen=True, kw_only=True, omit_defaults=True):
    events: Annotated[list[Event], Meta(min_length=1, max_length=MOST_EVENTS)]
    prefixes: dict[str, Tokens] = {}  # by name: how many tokens the requests that open with it have in common
    one_replica: bool = False  # all have one session's header
    fault: EpisodeFault | None = None
    plays: Count = 20
    fill_tokens: Tokens | None = None  # if it shows nothing, it is played again once so many have filled the caches

    def __post_init__(self) -> None:
        earlier: list[str] = []
        for event in self.events:
            _check_known("is not sent by an earlier event", (event.cancel, event.after, event.retry_of), earlier)
            _check_known("is not among 'prefixes'", [event.request.prefix], self.prefixes)
            earlier += filter(None, [event.send])
        for name, times in Counter(earlier).most_common(1):
            if times > 1:
                raise ValueError(f"more than one request is named {name!r}")

    @property
    def size(self) -> int:
        return len(self.events) + bool(self.fault)

    @property
    def sends(self) -> dict[str, Event]:
        return {event.send: event for event in self.events if event.send}

    @property
    def requests(self) -> dict[str, Request]:
        """Each by its name. A retry is like the request that it repeats."""
        found: dict[str, Request] = {}
        for name, event in self.sends.items():
            found[name] = found[event.retry_of] if event.retry_of else event.request
        return found

    @property
    def cancelled(self) -> set[str]:
        return {event.cancel for event in self.events if event.cancel}

    def first_sent(self, name: str) -> str:
        """Returns the request that this one repeats, through any retries, or else itself."""
        sends = self.sends
        while earlier := sends[name].retry_of:
            name = earlier
        return name

    def with_events(self, events: Iterable[Event], **changes: Any) -> Self:
        """Returns it with other events, and only the prefixes that they use."""
        events, prefixes = list(events), changes.pop("prefixes", self.prefixes)
        used = {event.request.prefix for event in events}
        return replace(self, events=events, prefixes={p: n for p, n in prefixes.items() if p in used}, **changes)

    def one_at_a_time(self, until: Collection[str] = ()) -> Self:
        """Returns its control: the same requests, each sent once the last has ended, with no cancel and no fault.

        With `until`, it ends at the last of those requests, which no later one could affect.
        """
        sends, events = list(self.sends.values()), list[Event]()
        end = max((at + 1 for at, event in enumerate(sends) if event.send in until), default=None)
        for event in sends[:end]:
            last = events[-1].send if events else None
            events.append(replace(event, after=last, stage="ended" if last else "sent", wait_s=0.0))
        return self.with_events(events, fault=None)

    def unshared(self) -> Self:
        """Returns a control that meets no cache either: one at a time, and each request on text of its own."""
        requests = self.requests
        events = [
            replace(event, retry_of=None, request=replace(requests[name], prefix=requests[name].prefix and name))
            for name, event in self.one_at_a_time().sends.items()
        ]
        prefixes = {name: self.prefixes[each.prefix] for name, each in requests.items() if each.prefix}
        return self.with_events(events, prefixes=prefixes, fault=None)


def _check_known(problem: str, names: Iterable[str | None], known: Iterable[str]) -> None:
    for name in names:
        if name is not None and name not in known:
            raise ValueError(f"{name!r} {problem}" + (f"; {suggestion(name, list(known))}" if known else ""))
