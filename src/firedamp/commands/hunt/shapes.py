"""Draws what an episode's requests are like: who sends each, how long it is, and what it asks for."""

from typing import Any, get_args

from msgspec.structs import replace

from firedamp.commands.hunt.dice import Dice
from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.spec.episode import SHORT_OUTPUT_TOKENS, SHORT_PROMPT_TOKENS, Request, Spot
from firedamp.traffic.episodes import least_prompt_tokens
from firedamp.traffic.tasks import AUDITED_TOKENS, SMALLEST_CHUNK_TOKENS
from firedamp.wire.dialect import DIALECTS, options_of

_USUAL_PAGE_TOKENS = 16  # where it is not known; the edges of larger pages are among its own
_SHORTEST_PREFIX_TOKENS = 64
_USUAL_PREFILL_S, _LONG_PREFILL_S, _CANCELLABLE_PREFILL_S, _LONG_DECODE_S = 0.15, 0.5, 0.05, 1.0
_MOST_OUTPUT_TOKENS = 512
_EDGE_OFFSETS = 0, 0, 0, -1, -1, 1, 1, -2, 2, -3, 3, -5, 5, -8, 8
_ROOM_TOKENS = 128  # under the limit, which keeps all but the pool's own edge out of its last page


class Shapes:
    """Draws the requests of one episode. Each of the features that are `on` goes to some of them."""

    def __init__(
        self, manifest: Manifest, geometry: Geometry, dice: Dice, on: set[str], share: float | None = None
    ) -> None:
        self._manifest, self._geometry, self._dice, self._on = manifest, geometry, dice, on
        self._share = share or dice.between(0.4, 1.0)
        self._page = geometry.page_tokens or _USUAL_PAGE_TOKENS
        self._tenant = dice.one_of(manifest.lasting_tenants)
        longest = geometry.prefilled_in(_LONG_PREFILL_S if "long prompts" in on else _USUAL_PREFILL_S)
        self._longest = max(longest, SHORT_PROMPT_TOKENS * (4 if "long prompts" in on else 2))
        self._shortest = SHORT_PROMPT_TOKENS
        if on & {"cancel in prefill", "long prompts"}:
            self._shortest = max(SHORT_PROMPT_TOKENS, geometry.prefilled_in(_CANCELLABLE_PREFILL_S))
        self._usual = round(dice.scale(self._shortest, self._longest))
        self.prefixes: dict[str, int] = {}
        self._first_with: dict[str, Request] = {}  # by prefix

    def has(self, feature: str) -> bool:
        return feature in self._on and self._dice.chance(self._share)

    def bystander(self) -> Request:
        tenant = self._dice.one_of(self._manifest.lasting_tenants)
        return Request(tenant=tenant, asks_about=self._dice.one_of(("start", "end")))

    def short(self) -> Request:
        request = self._sender()
        request = replace(request, **self._options(request))
        return self._fitted(replace(request, prompt_tokens=least_prompt_tokens(self._manifest, request, 0)))

    def flood(self, tokens: int) -> Request:
        return self._fitted(Request(tenant=self._tenant, prompt_tokens=tokens, asks_about="end"))

    def request(self, *, must_share: bool = False) -> Request:
        dice, request = self._dice, self._sender()
        if must_share or ("prefix" in self._on and dice.chance(0.8)):
            request = self._with_prefix(request)
        request = replace(request, **self._options(request))
        prefix_tokens = self.prefixes.get(request.prefix or "", 0)
        tokens = self._usual if self.has("equal lengths") else round(dice.scale(self._shortest, self._longest))
        if "short prompts" in self._on and dice.chance(self._share / (2 if "cancel in prefill" in self._on else 1)):
            tokens = 0  # little more than its prefix
        tokens = max(tokens, least_prompt_tokens(self._manifest, request, prefix_tokens))
        spots = [spot for spot in get_args(Spot) if request.prefix or "prefix" not in spot]
        request = replace(request, prompt_tokens=self._near_an_edge(tokens), asks_about=dice.one_of(spots))
        return self._fitted(request)

    def at_the_limit(self) -> Request:
        request = self._sender()
        limit = self._manifest.of_model(request.model).target.limits.tokens or AUDITED_TOKENS
        edge = self._dice.one_of((limit, limit - request.output_tokens, limit - self._page))
        return replace(request, prompt_tokens=edge + self._dice.one_of(_EDGE_OFFSETS), asks_about="end")

    def _sender(self) -> Request:
        manifest, dice = self._manifest, self._dice
        tenant = dice.one_of(manifest.lasting_tenants) if self.has("tenants") else self._tenant
        request = Request(tenant=tenant)
        if self.has("models"):
            model, adapter = dice.one_of(
                [*((name, None) for name in manifest.models), *((None, name) for name in manifest.adapters)]
            )
            tenants = manifest.of_model(model).lasting_tenants
            request = Request(tenant=tenant if tenant in tenants else tenants[0], model=model, adapter=adapter)
        seen = manifest.of_model(request.model)
        api = dice.one_of(seen.endpoints) if self.has("APIs") else None
        return replace(request, api=api, tools=self.has("tools") and seen.api_name(api) in seen.tool_use)

    def _with_prefix(self, request: Request) -> Request:
        dice = self._dice
        if self._first_with and dice.chance(0.85):
            first = self._first_with[dice.one_of(list(self._first_with))]
            # Another tenant, model or template would usually keep it from the cache.
            kept = ("tenant", "model", "adapter", "api", "tools") if dice.chance(0.85) else ()
            return replace(request, prefix=first.prefix, **{name: getattr(first, name) for name in kept})
        name = next(name for at in range(1, len(self.prefixes) + 2) if (name := f"p{at}") not in self.prefixes)
        shortest = _SHORTEST_PREFIX_TOKENS if dice.chance(0.4) else self._shortest / 2
        most = (self._room(request) - least_prompt_tokens(self._manifest, request, 0)) * 0.8
        tokens = self._near_an_edge(round(dice.scale(shortest, self._usual)))
        self.prefixes[name] = max(_SHORTEST_PREFIX_TOKENS, min(tokens, int(most) // self._page * self._page))
        self._first_with[name] = request = replace(request, prefix=name)
        return request

    def _options(self, request: Request) -> dict[str, Any]:
        dice, offered = self._dice, options_of(DIALECTS[self._manifest.api_name(request.api)])
        options: dict[str, Any] = {"stream": not self.has("unstreamed"), "padded": not self.has("unpadded")}
        options["slow_reader"] = options["stream"] and self.has("slow reader")
        if self.has("long answers"):
            most = min(_MOST_OUTPUT_TOKENS, _LONG_DECODE_S / self._geometry.output_token_s)
            options["output_tokens"] = round(dice.between(SHORT_OUTPUT_TOKENS, max(most, 2 * SHORT_OUTPUT_TOKENS)))
        if self.has("choices") and "choices" in offered:
            options["choices"] = dice.one_of((2, 2, 3, 4))
        if self.has("log-probabilities") and "logprobs" in offered:
            options["logprobs"] = dice.one_of((1, 2, 5, 20))
        if self.has("stop strings") and "stop" in offered:
            options["stop"] = dice.one_of(("hit", "near-miss"))
        return options

    def _near_an_edge(self, tokens: int) -> int:
        """Rounds a length up to about the edge of a chunk or a page, where those features are on."""
        if self.has("chunk edges"):
            size = 1 << int(
                self._dice.between(SMALLEST_CHUNK_TOKENS.bit_length() - 1, (2 * self._longest).bit_length())
            )
            size = min(size, 1 << AUDITED_TOKENS.bit_length() - 1)
            beyond = round(self._dice.scale(1, size / 2)) if self._dice.chance(0.3) else 0
        elif self.has("page edges"):
            size, beyond = self._page, 0
        else:
            return tokens
        offset = beyond or self._dice.one_of(_EDGE_OFFSETS)
        return -((offset - tokens) // size) * size + offset

    def _room(self, request: Request) -> int:
        seen = self._manifest.of_model(request.model)
        limit = seen.target.limits.tokens or AUDITED_TOKENS
        return limit - request.output_tokens - seen.reasoning_allowance - min(_ROOM_TOKENS, limit // 16)

    def _fitted(self, request: Request) -> Request:
        """Shortens a prompt that is too long by whole pages, so that it keeps its place in the last."""
        pages = max(0, -((self._room(request) - request.prompt_tokens) // self._page))
        return replace(request, prompt_tokens=max(1, request.prompt_tokens - pages * self._page))
