"""The OpenAI-style front. It advertises the context and gives the prefill pool's size to nobody."""

import asyncio
import json
import time

from aiohttp import web

from .scheduler import Request

MODEL_NAME = "smol"
_DEFAULT_OUTPUT_TOKENS = 64


class Api:
    def __init__(self, scheduler, tokenizer, *, context_tokens, pool_tokens, defect):
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._context_tokens = context_tokens
        self._pool_tokens = pool_tokens
        self._defect = defect

    def routes(self):
        return [web.get("/v1/models", self._models), web.post("/v1/chat/completions", self._chat)]

    async def _models(self, _):
        model = {"id": MODEL_NAME, "object": "model", "max_model_len": self._context_tokens}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, http):
        loop, output = asyncio.get_running_loop(), asyncio.Queue()
        try:
            body = await http.json()
            key = http.headers.get("Authorization")
            request = self._read(body, key, lambda item: loop.call_soon_threadsafe(output.put_nowait, item))
        except (ValueError, TypeError, KeyError) as error:
            refusal = {"object": "error", "message": str(error), "type": "BadRequestError", "param": None, "code": 400}
            return web.json_response(refusal, status=400)
        self._scheduler.submit(request)
        try:
            return await self._answer(http, body, request, output)
        finally:
            request.abandoned = True

    def _read(self, body, key, emit):
        text = self._tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, tokenize=False)
        prompt = self._tokenizer.encode(text, add_special_tokens=False)
        count, context = len(prompt), self._context_tokens
        if count >= context:
            raise ValueError(
                f"The input ({count} tokens) is longer than the model's context length ({context} tokens)."
            )
        asked = body.get("max_completion_tokens", body.get("max_tokens"))
        budget = min(_DEFAULT_OUTPUT_TOKENS, context - count) if asked is None else int(asked)
        if budget < 1:
            raise ValueError(f"max_tokens must be at least 1, got {budget}.")
        if count + budget > context:
            raise ValueError(
                f"Requested token count exceeds the model's maximum context length of {context} tokens. "
                f"You requested a total of {count + budget} tokens: {count} tokens from the input messages and "
                f"{budget} tokens for the completion."
            )
        rejected = count > self._pool_tokens
        if rejected and not self._defect:
            raise ValueError(f"Input length ({count} tokens) exceeds the maximum allowed length.")
        return Request(
            prompt=prompt,
            rejected=rejected,
            scope=(key, body.get("cache_salt")),
            max_tokens=budget,
            min_tokens=int(body.get("min_tokens") or 0),
            ignore_eos=bool(body.get("ignore_eos")),
            temperature=float(body.get("temperature") or 0),
            emit=emit,
        )

    async def _answer(self, http, body, request, output):
        head = {"id": request.id, "created": int(time.time()), "model": MODEL_NAME}
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(*choices, **fields):
            if not stream.prepared:
                await stream.prepare(http)
            chunk = {**head, "object": "chat.completion.chunk", "choices": choices, **fields}
            await stream.write(f"data: {json.dumps(chunk)}\n\n".encode())

        tokens, sent = [], 0
        while isinstance(item := await output.get(), int):
            tokens.append(item)
            # A character may span tokens, and is held back until it is whole.
            if body.get("stream") and (fresh := self._text(tokens).rstrip("\ufffd")[sent:]):
                await send({"index": 0, "delta": {"content": fresh}, "finish_reason": None})
                sent += len(fresh)
        usage = {"prompt_tokens": len(request.prompt), "completion_tokens": len(tokens)}
        usage["total_tokens"] = sum(usage.values())
        if request.cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": request.cached_tokens}
        rest = {"role": "assistant", "content": self._text(tokens)[sent:]}
        if not body.get("stream"):
            choice = {"index": 0, "message": rest, "finish_reason": item}
            return web.json_response({**head, "object": "chat.completion", "choices": [choice], "usage": usage})
        await send({"index": 0, "delta": rest, "finish_reason": item})
        if (body.get("stream_options") or {}).get("include_usage"):
            await send(usage=usage)
        await stream.write(b"data: [DONE]\n\n")
        return stream

    def _text(self, tokens):
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
