"""Draws episodes from a seed: which requests each has, and when each is sent, cancelled or retried."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from firedamp.chaos.episode_injector import as_asked_for
from firedamp.chaos.sender import reference_tokens
from firedamp.commands.hunt import features
from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.shapes import Shapes
from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.spec.episode import Episode, EpisodeFault, Event, Request

_FEWEST_REQUESTS, _MOST_REQUESTS = 3, 8
_SMALLEST_BURST, _LARGEST_BURST = 3, 20
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.002, 0.25
_BYSTANDERS = 2
_MOST_WORK_S = 30.0  # beyond which an episode gets no more requests, on a target that doesn't batch
# The share of episodes in which a request may be sent at each stage of another. Stages too crowd each other out.
_MOMENTS = {"at once": 0.5, "prefill": 0.6, "decode": 0.4, "end": 0.2}
_FLOOD_SHARE, _MOST_FLOODS = 0.55, 8


class Draft:
    """An episode that is being drawn."""

    def __init__(self, manifest: Manifest, geometry: Geometry, dice: Dice) -> None:
        self._manifest, self._geometry, self._dice = manifest, geometry, dice
        self._on = features.drawn(dice, features.weights(manifest, geometry))
        self._shapes = Shapes(manifest, geometry, dice, self._on)
        self._events: list[Event] = []
        self._requests: dict[str, Request] = {}
        self._start: dict[str, Any] = {}  # of a request that waits for no other of its kind
        self._first_anchor = 0
        self._moments = [name for name, share in _MOMENTS.items() if dice.chance(share)] or ["prefill"]

    def whole(self) -> Episode:
        dice, on = self._dice, self._on
        if {"prefix", "warm prefix"} <= on:
            self._wait_for(self._send(self._shapes.request(must_share=True)))
        if "eviction" in on:
            self._flood()
        if "pool edges" in on:
            self._add(self._shapes.at_the_limit())
        for _ in self._up_to(dice.between(_FEWEST_REQUESTS, _MOST_REQUESTS), least=2):
            self._add(self._shapes.request())
        if "burst" in on:
            when = self._moment()
            for _ in self._up_to(dice.scale(_SMALLEST_BURST, _LARGEST_BURST), least=2):
                self._send(self._shapes.request(), **when)
        for _ in self._up_to(_BYSTANDERS, least=1):
            self._send(self._shapes.bystander(), bystander=True, **self._moment())
        episode = Episode(events=self._events, prefixes=self._shapes.prefixes)
        return episode.with_events(self._events, one_replica="any replica" not in on, fault=self._fault())

    def _up_to(self, count: float, least: int) -> Iterator[int]:
        """Counts requests to add, for as long as the episode stays short."""
        for at in range(round(count)):
            work_s = sum(map(self._geometry.work_s, self._requests.values()))
            if at >= least and self._geometry.at_once == 1 and work_s > _MOST_WORK_S:
                return
            yield at

    def _send(self, request: Request, **fields: Any) -> str:
        name = next(name for at in itertools.count(1) if (name := f"q{at}") not in self._requests)
        self._requests[name] = request
        self._events.append(Event(send=name, request=Request() if "retry_of" in fields else request, **fields))
        return name

    def _wait_for(self, name: str) -> None:
        """Makes all that follow wait for this request's end."""
        self._start, self._first_anchor = {"after": name, "stage": "ended"}, len(self._requests)

    def _flood(self) -> None:
        """Sends more than a pool of new text, ahead of the other requests or beside them."""
        whole = reference_tokens(self._manifest)
        each = round(_FLOOD_SHARE * whole)
        for _ in range(min(_MOST_FLOODS, math.ceil((self._manifest.target.pool_tokens or whole) / each))):
            last = self._send(self._shapes.flood(each), **self._start)
        if self._dice.chance(0.5):
            self._wait_for(last)

    def _add(self, request: Request) -> None:
        """Sends a request, and may cancel it and send it again."""
        name = self._send(request, **self._moment())
        for _ in range(2):
            is_cancelled = self._cancel(name)
            if "retry" not in self._on or not self._dice.chance(0.8 if is_cancelled else 0.15):
                return
            when = {"after": name, "stage": "ended", "wait_s": self._wait_s(_LONGEST_WAIT_S / 2)}
            name = self._send(request, retry_of=name, **when if is_cancelled else self._moment_in(name))
            if self._dice.chance(0.75):
                return

    def _cancel(self, name: str) -> bool:
        request, geometry, dice = self._requests[name], self._geometry, self._dice
        stages = [stage for stage in ("upload", "prefill", "decode") if f"cancel in {stage}" in self._on]
        if not (stages and dice.chance(0.45)):
            return False
        prefill_s, decode_s = geometry.prefill_s(request.prompt_tokens), geometry.decode_s(request.output_tokens)
        match dice.one_of(stages):
            case "upload":
                cancel = Event(cancel=name, in_upload=True, wait_s=self._wait_s(_LONGEST_WAIT_S / 4))
            case "prefill":
                cancel = Event(cancel=name, wait_s=_in_ms(dice.between(0.1, 1.0) * prefill_s))
            case _ if request.stream:
                cancel = Event(cancel=name, stage="answering", wait_s=self._wait_s(decode_s))
            case _:
                cancel = Event(cancel=name, wait_s=_in_ms(prefill_s + dice.between(0, decode_s)))
        self._events.append(cancel)
        return True

    def _moment(self) -> dict[str, Any]:
        """Draws when a request is sent: at some stage of an earlier one, and most often of the last."""
        if not (earlier := list(self._requests)[self._first_anchor :]):
            return self._start
        return self._moment_in(earlier[-1] if self._dice.chance(0.4) else self._dice.one_of(earlier))

    def _moment_in(self, name: str) -> dict[str, Any]:
        request, geometry = self._requests[name], self._geometry
        was_cancelled = any(event.cancel == name for event in self._events)
        match self._dice.one_of([*self._moments, *["end"] * was_cancelled]):
            case "at once":
                return {"after": name}
            case "prefill":
                return {"after": name, "wait_s": self._wait_s(geometry.prefill_s(request.prompt_tokens))}
            case "decode":
                wait_s = self._wait_s(geometry.decode_s(request.output_tokens))
                return {"after": name, "stage": "answering", "wait_s": wait_s}
        return {"after": name, "stage": "ended", "wait_s": self._wait_s(_LONGEST_WAIT_S / 4)}

    def _wait_s(self, span_s: float) -> float:
        """Draws a moment in a stage: anywhere in it, or else early, where windows are narrow."""
        dice = self._dice
        return _in_ms(dice.between(0, span_s) if dice.chance(0.5) else dice.scale(_SHORTEST_WAIT_S, span_s))

    def _fault(self) -> EpisodeFault | None:
        if not (self._manifest.plan and "fault" in self._on):
            return None
        longest = max(request.prompt_tokens for request in self._requests.values())
        at_s = self._wait_s(self._geometry.prefill_s(longest))
        return replace(as_asked_for(self._dice.one_of(self._manifest.plan.faults)), at_s=at_s)


def _in_ms(seconds: float) -> float:
    return round(seconds, 3)
