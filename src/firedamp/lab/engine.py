"""What prefill and decode nodes share: a pool, its limits, and SGLang's discovery and control endpoints."""

import asyncio
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from aiohttp import web

from firedamp.lab import metrics
from firedamp.lab.admission import Admission
from firedamp.lab.apis import APIS
from firedamp.lab.pool import Pool
from firedamp.lab.protocol import ABORTED, Abort, Chat, Refusal, TooLong, parse
from firedamp.lab.scope import Scope
from firedamp.lab.server import Server
from firedamp.lab.settings import MODEL_NAME, PAGE_TOKENS, Defect, Node, Setup
from firedamp.lab.tokens import Tokens, render

# Every figure that gives away the pool's size, alone or beside `token_usage`.
_POOL_FIGURES = {
    "max_total_num_tokens",
    "max_req_input_len",
    "num_used_tokens",
    "kv_available_tokens",
    "kv_evictable_tokens",
}
_HISTORY_TOKENS = 2048
_COUNTERS = (
    "num_requests_total",
    "num_aborted_requests_total",
    "num_transfer_failed_reqs_total",
    "prompt_tokens_total",
    "cached_tokens_total",
    "generation_tokens_total",
)


class Engine(Server):
    max_running: int

    def __init__(self, setup: Setup, node: Node) -> None:
        super().__init__(setup, node)
        self.pool = Pool(node.pool_pages, wipes=self.settings.wipe_pages)
        self.admission = Admission(node.pool_pages, max_running=self.max_running, max_queued=self.settings.max_queued)
        self.pool_tokens = node.pool_pages * PAGE_TOKENS
        self.max_request_tokens = min(self.settings.context_tokens, self.pool_tokens)
        # SGLang's `max_req_input_len`: the shortest prompt that is refused.
        self.input_limit_tokens = self.max_request_tokens - 6
        self.totals = dict.fromkeys(_COUNTERS, 0)
        # For defects that strike by chance. The model has a generator of its own for each prompt.
        self.rng = random.Random(f"{self.settings.seed}/{node.name}")
        self._live: dict[Scope, tuple[str | None, ...]] = {}
        # Kept, or the garbage collector would release what they hold.
        self._leaked: list[AsyncExitStack] = []

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/server_info", self._server_info),
            web.get("/get_server_info", self._server_info),
            web.get("/metrics", self._metrics),
            web.post("/abort_request", self._abort),
            web.get("/flush_cache", self._flush),
            web.post("/flush_cache", self._flush),
        ]

    async def read_chat(self, request: web.Request) -> tuple[Chat, Tokens]:
        """SGLang's HTTP process: it tokenizes, and knows of the context but not of the pool."""
        chat = APIS[request.path].read(await request.read())
        prompt = Tokens(render(chat.turns))
        context_tokens, budget = self.settings.context_tokens, chat.output_budget
        if prompt.count >= context_tokens:
            raise TooLong(
                f"The input ({prompt.count} tokens) is longer than the model's context length "
                f"({context_tokens} tokens).",
            )
        if budget is not None and prompt.count + budget > context_tokens:
            raise TooLong(
                f"Requested token count exceeds the model's maximum context length of {context_tokens} tokens. "
                f"You requested a total of {prompt.count + budget} tokens: {prompt.count} tokens from the input "
                f"messages and {budget} tokens for the completion.",
            )
        if budget is not None and (chat.min_tokens or 0) > budget:
            raise Refusal(400, f"min_new_tokens must be in [0, max_new_tokens({budget})], got {chat.min_tokens}.")
        return chat, prompt

    def adapter_of(self, chat: Chat) -> str:
        """Takes both SGLang's BASE:ADAPTER and the adapter's own name. It is empty for the base model."""
        name = (chat.model or "").rpartition(":")[2]
        return name if name in self.settings.adapter_names else ""

    def trim_history(self, turns: list[tuple[str, str]], prompt: Tokens) -> Tokens:
        """Drops the oldest turns that overflow a small default window, if the engine has one, as Ollama does."""
        if not self.settings.has(Defect.DROPPED_HISTORY):
            return prompt
        count, first = prompt.count, 0
        while count > _HISTORY_TOKENS and first < len(turns) - 1:
            count -= Tokens(render([turns[first]])).count - Tokens(render([])).count
            first += 1
        return Tokens(render(turns[first:])) if first else prompt

    def check_fit(self, prompt: Tokens) -> None:
        """SGLang's scheduler: it holds the prompt against this node's own pool."""
        if prompt.count >= self.input_limit_tokens:
            limit = "" if self.settings.hide_pool else f" ({self.input_limit_tokens} tokens)"
            raise TooLong(
                f"Input length ({prompt.count} tokens) exceeds the maximum allowed length{limit}. "
                "Use a shorter input or enable --allow-auto-truncate.",
            )

    @contextmanager
    def track(self, scope: Scope, *names: str | None) -> Iterator[None]:
        """Count a request, and let `/abort_request` find it by any of its names."""
        self._live[scope] = names
        self.totals["num_requests_total"] += 1
        try:
            yield
        except (asyncio.CancelledError, ConnectionError):
            self.totals["num_aborted_requests_total"] += 1
            if self.settings.has(Defect.SHARED_REQUEST_ID) and (rid := names[-1]):  # it aborts by the client's id
                for other in [each for each, its in self._live.items() if each is not scope and rid in its]:
                    other.interrupt(Refusal(ABORTED, "Aborted."))
            raise
        except Refusal as refusal:
            self.totals["num_aborted_requests_total"] += refusal.status == ABORTED
            self.totals["num_transfer_failed_reqs_total"] += refusal.status == 500
            raise
        finally:
            del self._live[scope]

    @asynccontextmanager
    async def holdings(self) -> AsyncIterator[AsyncExitStack]:
        """What a request holds of the pool, to be given back however it ends."""
        async with AsyncExitStack() as held:
            try:
                yield held
            except (asyncio.CancelledError, ConnectionError):
                if self.settings.has(Defect.ABORT_LEAK):
                    self._leaked.append(held.pop_all())
                raise

    def evictable_pages(self) -> int:
        return 0

    def cache_totals(self) -> dict[str, int]:
        return {}

    def flush_cache(self) -> None:
        """Only prefill nodes keep a cache."""

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": MODEL_NAME, "object": "model", "owned_by": "sglang"}
        adapters = [model | {"id": name, "parent": MODEL_NAME} for name in self.settings.adapter_names]
        listed = [model | {"max_model_len": self.settings.context_tokens}, *adapters]
        return web.json_response({"object": "list", "data": listed})

    async def _server_info(self, request: web.Request) -> web.Response:
        info = {
            "version": "0.5.19" if self.settings.has(Defect.STALE_PAGES) else "0.5.22",
            "model_path": MODEL_NAME,
            "served_model_name": MODEL_NAME,
            "disaggregation_mode": self.node.role,
            "context_length": self.settings.context_tokens,
            "page_size": PAGE_TOKENS,
            "max_total_num_tokens": self.pool_tokens,
            "max_req_input_len": self.input_limit_tokens,
            "allow_auto_truncate": self.settings.has(Defect.SILENT_TRUNCATION),
            # SGLang really does hand this out, so a client must not store the reply whole.
            "api_key": self.keys[0] if self.keys else None,
        }
        return web.json_response({name: value for name, value in info.items() if self._shows(name)})

    async def _metrics(self, request: web.Request) -> web.Response:
        used_tokens = self.admission.held_pages * PAGE_TOKENS
        values = {
            **self.totals,
            **self.cache_totals(),
            "context_len": self.settings.context_tokens,
            "page_size": PAGE_TOKENS,
            "max_total_num_tokens": self.pool_tokens,
            "num_used_tokens": used_tokens,
            "token_usage": round(used_tokens / self.pool_tokens, 2),
            "kv_available_tokens": self.pool.free_pages * PAGE_TOKENS,
            "kv_evictable_tokens": self.evictable_pages() * PAGE_TOKENS,
            "num_running_reqs": self.admission.running,
            "num_queue_reqs": self.admission.queued,
            "cache_hit_rate": self.totals["cached_tokens_total"] / max(self.totals["prompt_tokens_total"], 1),
        }
        return metrics.expose({name: value for name, value in values.items() if self._shows(name)})

    def _shows(self, figure: str) -> bool:
        return not (self.settings.hide_pool and figure in _POOL_FIGURES)

    async def _abort(self, request: web.Request) -> web.Response:
        abort = parse(await request.read(), Abort)
        for scope, names in self._live.items():
            if abort.abort_all or abort.rid in names:
                scope.interrupt(Refusal(ABORTED, "Aborted."))
        return web.Response()

    async def _flush(self, request: web.Request) -> web.Response:
        # With a timeout SGLang waits for a quiet moment. Dropping what nobody is reading is safe at any moment.
        if self._live and "timeout" not in request.query:
            return web.Response(status=400, text="Cache not flushed: there are running or waiting requests.\n")
        self.flush_cache()
        return web.Response(text="Cache flushed.\n")
