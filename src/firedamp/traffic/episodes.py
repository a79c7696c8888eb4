"""Turns an episode's requests into recipes, with fresh marks."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Part, Recipe
from firedamp.spec.episode import MOST_EVENTS, SHORT_PROMPT_TOKENS, Episode, Event, Request, Stop
from firedamp.traffic import costs, tasks
from firedamp.traffic.recipes import TICKET_TOKENS, Recipes
from firedamp.traffic.tool_calls import CALL_TOKENS

EPISODE, REPLAY, GEOMETRY = "episode", "replay", "geometry"  # as `sent_by` has them
# Every other line holds one of the first two. The others begin as lines do, so an engine holds text back for them.
STOPS: dict[Stop, list[str]] = {"hit": ["found a", "a new"], "near-miss": ["reference codex", "before spring"]}
_SAMPLING_TEMPERATURE = 0.01  # vLLM refuses several choices at 0
_PREFACE_TOKENS = 48
_FILLING_AT_ONCE = 4
_LEAD_TOKENS = 60  # about the two lines that a short answer holds


def least_prompt_tokens(manifest: Manifest, request: Request, prefix_tokens: int) -> int:
    """Returns the shortest that the request can be, with lines of its own and a question."""
    known = manifest.of_model(request.model).costs
    cost = known.of(request.tenant or manifest.lasting_tenants[0])
    own = cost.fixed + max(known.questions.values()) + cost.block + max(0, manifest.api(request.api).extra_tokens)
    return math.ceil(max(own + prefix_tokens, tasks.short_tokens(known)) + request.tools * known.parts.tools)


class EpisodeRecipes:
    """Makes the recipes of one play."""

    def __init__(self, recipes: Recipes, geometry: Geometry, serial: Callable[[], int]) -> None:
        self._recipes, self._geometry, self._serial = recipes, geometry, serial
        self._prefixes: dict[str, Part] = {}
        self.number = serial()

    def of(self, episode: Episode) -> dict[str, Recipe]:
        made: dict[str, Recipe] = {}
        stalled = {event.cancel for event in episode.events if event.in_upload}
        for name, request in episode.requests.items():
            if first := made.get(episode.sends[name].retry_of or ""):
                recipe = self._recipes.again(first, self._serial(), twin=first.twin or first.number)
                recipe.new_tokens = 0
            else:
                recipe = self._new(request, episode)
            recipe.manner = "stalled_upload" if name in stalled else "slow_reader" if request.slow_reader else "plain"
            recipe.episode, recipe.event = self.number, name
            recipe.session = self.number if episode.one_replica else None
            made[name] = recipe
        return made

    def _new(self, request: Request, episode: Episode) -> Recipe:
        recipes = self._recipes.of(request.model)
        api = None if request.api == recipes.manifest.target.dialect else request.api
        manifest, tenant = recipes.manifest, request.tenant or recipes.manifest.lasting_tenants[0]
        prefix_tokens = episode.prefixes.get(request.prefix or "", 0)
        tokens = max(request.prompt_tokens, least_prompt_tokens(manifest, request, prefix_tokens))
        may_pad = request.padded and request.choices == 1 and not request.stop
        fields: dict[str, Any] = {
            "parts": [self._prefix(request.prefix, prefix_tokens, tenant, manifest)] if request.prefix else [],
            "padding": manifest.api(api).padding if may_pad else [],
            "temperature": max(manifest.scenario.temperature, _SAMPLING_TEMPERATURE * (request.choices > 1)),
            "endpoint": api,
            "choices": request.choices if request.choices > 1 else None,
            "logprobs": request.logprobs or None,
            "stop": STOPS[request.stop] if request.stop else None,
            **{name: getattr(request, name) for name in ("stream", "tools", "adapter")},
        }
        lengths, serial = (tokens, request.output_tokens), self._serial()
        aim, hardest = _aim(request, tokens, prefix_tokens), tasks.hardest_task(manifest, tokens)
        may_call = request.tools and manifest.tools_on(api).calls and request.choices == 1 and not request.stop
        if hardest == "echo":
            recipe = recipes.chosen(serial, tenant, "audit", *lengths, ticket_word=True, **fields)
        elif hardest == "repeat":
            recipe = recipes.with_task(serial, tenant, "audit", "repeat", lengths, aim, **fields)
        elif may_call:
            lengths = tokens, max(request.output_tokens, CALL_TOKENS + _PREFACE_TOKENS)
            recipe = recipes.with_task(serial, tenant, "audit", "call", lengths, aim, **fields | {"padding": []})
        else:
            recipe = recipes.with_task(serial, tenant, "audit", "copy", lengths, aim, **fields)
        # A floor far beyond the lengths that were timed would multiply their noise.
        return replace(recipe, new_tokens=0) if 0 < self._geometry.calibrated_tokens < tokens else recipe

    def _prefix(self, name: str, tokens: int, owner: str, manifest: Manifest) -> Part:
        if name not in self._prefixes:
            empty = Part("shared", self._serial(), owner)
            self._prefixes[name] = costs.sized(manifest, empty, tokens - self._geometry.opening_tokens)
        return self._prefixes[name]


def _aim(request: Request, prompt_tokens: int, prefix_tokens: int) -> tasks.Aim:
    if request.asks_about == "chunk-edge":
        return tasks.before_chunk(1 << max(prompt_tokens - _LEAD_TOKENS, 2).bit_length() - 1)
    places = {
        "start": 0,
        "prefix-end": max(0, prefix_tokens - _LEAD_TOKENS),
        "after-prefix": prefix_tokens + _LEAD_TOKENS,
        "middle": prompt_tokens // 2,
        "end": prompt_tokens,
    }
    return tasks.Aim("token", places[request.asks_about])


def filling(manifest: Manifest, tokens: int) -> Episode:
    """Returns an episode that sends so many tokens of new text, a few requests at a time."""
    each = max(SHORT_PROMPT_TOKENS, (manifest.target.limits.tokens or tokens) // _FILLING_AT_ONCE)
    request = Request(prompt_tokens=each, output_tokens=TICKET_TOKENS, padded=False)
    names = [f"fill-{at}" for at in range(min(MOST_EVENTS, math.ceil(tokens / each)))]
    events = [Event(send=name, request=request) for name in names[:_FILLING_AT_ONCE]]
    followers = zip(names[_FILLING_AT_ONCE:], names, strict=False)
    return Episode(events=events + [Event(send=n, after=last, stage="ended", request=request) for n, last in followers])
