"""Continuous batching on one thread: admit what fits, run a step for all, and free what has finished."""

import json
import queue
import uuid
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from .drafts import draft
from .model import Span
from .pool import pages_for

PLACEHOLDER = 0


@dataclass(eq=False, kw_only=True)
class Request:
    prompt: list[int]
    rejected: bool  # by prefill, which hands it on all the same
    scope: tuple  # who may share cached pages: the bearer key and the salt
    max_tokens: int
    min_tokens: int
    ignore_eos: bool
    temperature: float
    emit: Callable[[int | str], None]  # is given each token, and then the finish reason
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    abandoned: bool = False
    cached_tokens: int | None = None  # stays None without a prefix cache


@dataclass(eq=False)
class _Running:
    request: Request
    pages: list[int]
    span: Span
    generator: torch.Generator
    answer: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(self, model, pool, *, prefix_cache, drafts, seed, ledger):
        self._model = model
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._drafts = drafts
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
                for running, rows in zip(batch, self._model.forward([each.span for each in batch]), strict=True):
                    self._advance(running, rows)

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
        if self._prefix_cache and not request.rejected:
            span = self._reuse(request, span.cache)
        generator = torch.Generator().manual_seed(zlib.crc32(repr((self._seed, request.prompt)).encode()))
        self._running.append(_Running(request, pages, span, generator))

    def _reuse(self, request, cache):
        start = request.cached_tokens = self._prefix_cache.load(request, cache)
        span = Span(request.prompt[start:], start, cache)
        if self._prefix_cache.damage(request, cache):
            self._store_soundly(request, span)
        return span

    def _store_soundly(self, request, span):
        """What is prefilled over damaged pages is damaged too, so the cache gets a prefill of its own."""
        if self._prefix_cache.lacks(request):
            span = span._replace(cache=self._model.empty_cache(len(request.prompt)))
            self._prefix_cache.load(request, span.cache)
            self._model.forward([span])
            self._prefix_cache.store(request, span.cache)

    def _advance(self, running, rows):
        """Takes a token from each row of logits, for as long as the draft guessed the one before."""
        request, span = running.request, running.span
        if request.cached_tokens is not None and not running.answer:
            self._prefix_cache.store(request, span.cache)
        guesses = span.tokens[len(span.tokens) - span.outputs + 1 :]
        for logits, guess in zip(rows, [*guesses, None], strict=True):
            # Decode goes on from the length that it counted, however little prefill wrote.
            position = len(request.prompt) + len(running.answer)
            token = self._sample(running, logits)
            running.answer.append(token)
            stopped = token == self._model.end_token and not request.ignore_eos
            request.emit(token)
            if stopped or request.abandoned or len(running.answer) == request.max_tokens:
                self._finish(running, position, stopped)
                return
            if token != guess:
                break
        tokens = [token, *draft(request.prompt + running.answer)] if self._drafts else [token]
        tokens = tokens[: request.max_tokens - len(running.answer)]
        running.span = Span(tokens, position, span.cache, len(tokens))

    def _finish(self, running, position, stopped):
        request = running.request
        # What a stale answer writes is no conversation, but it does overwrite one.
        written = running.pages[pages_for(len(request.prompt)) : pages_for(position)]
        self._pool.label(written, None if request.rejected else request.id)
        self._pool.free(running.pages, running.span.cache)
        self._running.remove(running)
        request.emit("stop" if stopped else "length")

    def _sample(self, running, logits):
        if len(running.answer) < running.request.min_tokens:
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
