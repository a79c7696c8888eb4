"""Continuous batching on one thread: admit what fits, run a step for all, and free what has finished."""

import json
import queue
import uuid
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from .model import Span
from .pool import PAGE_TOKENS, Pool, pages_for

PLACEHOLDER = 0


@dataclass(eq=False, kw_only=True)
class Request:
    prompt: list[int]
    rejected: bool  # by prefill, which hands it on all the same
    max_tokens: int
    min_tokens: int
    ignore_eos: bool
    temperature: float
    emit: Callable[[int | str], None]  # is given each token, and then the finish reason
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    abandoned: bool = False


@dataclass(eq=False)
class _Running:
    request: Request
    pages: list[int]
    span: Span
    generator: torch.Generator
    generated: int = 0


class Scheduler:
    def __init__(self, model, *, pool_tokens, seed, ledger):
        self._model = model
        self._pool = Pool(model.empty_cache(pages_for(pool_tokens) * PAGE_TOKENS))
        self._seed = seed
        self._ledger = ledger
        self._arrivals = queue.SimpleQueue()
        self._waiting = deque()
        self._running = []

    def submit(self, request):
        self._arrivals.put(request)

    @torch.inference_mode()
    def run(self):
        while True:
            while not (self._arrivals.empty() and (self._waiting or self._running)):
                self._waiting.append(self._arrivals.get())
            self._admit()
            if batch := list(self._running):
                for running, logits in zip(batch, self._model.forward([each.span for each in batch]), strict=True):
                    self._advance(running, logits)

    def _admit(self):
        """One request a step, so that a first token waits for no later prompt."""
        self._waiting = deque(request for request in self._waiting if not request.abandoned)
        if not self._waiting:
            return
        request = self._waiting[0]
        pages = self._pool.allocate(len(request.prompt) + request.max_tokens)
        if pages is None:
            return
        self._waiting.popleft()
        prompt_pages = pages[: pages_for(len(request.prompt))]
        if request.rejected:
            self._account(request, prompt_pages)
        else:
            self._pool.label(prompt_pages, request.id)
        span = Span([PLACEHOLDER] if request.rejected else request.prompt, 0, self._pool.read(pages))
        generator = torch.Generator().manual_seed(zlib.crc32(repr((self._seed, request.prompt)).encode()))
        self._running.append(_Running(request, pages, span, generator))

    def _advance(self, running, logits):
        request = running.request
        # Decode goes on from the length that it counted, however little prefill wrote.
        position = len(request.prompt) + running.generated
        token = self._sample(running, logits)
        running.generated += 1
        stopped = token == self._model.end_token and not request.ignore_eos
        request.emit(token)
        if not (stopped or request.abandoned or running.generated == request.max_tokens):
            running.span = Span([token], position, running.span.cache)
            return
        # What a stale answer writes is no conversation, but it does overwrite one.
        written = running.pages[pages_for(len(request.prompt)) : pages_for(position)]
        self._pool.label(written, None if request.rejected else request.id)
        self._pool.free(running.pages, running.span.cache)
        self._running.remove(running)
        request.emit("stop" if stopped else "length")

    def _sample(self, running, logits):
        if running.generated < running.request.min_tokens:
            logits[self._model.end_token] = -torch.inf
        if not running.request.temperature:
            return int(logits.argmax())
        chances = (logits / running.request.temperature).softmax(-1)
        return int(torch.multinomial(chances, 1, generator=running.generator))

    def _account(self, request, pages):
        sources = self._pool.owners(pages)
        entry = {
            "id": request.id,
            "conversations": len(sources),
            "sources": sources,
            "conversations_in_pool": len(self._pool.owners()),
        }
        with self._ledger.open("a") as ledger:
            print(json.dumps(entry), file=ledger)
