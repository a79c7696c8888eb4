"""A loopback server that does no work, and keeps a log of what it served.

It reads each body to its end, and streams as many chunks as were asked for, shaped like vLLM's. They hold the ticket,
if the prompt has one, then any lines that a short prompt asks for, and then the prompt's first words. So a client that
grades answers and looks for marks has all of that to do.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import uvloop
from aiohttp import web

MODEL = "gpt2"
BYTES_PER_TOKEN = 4
_ENDS_BYTES = 2000
_SHORT_BYTES = 2**14
_BUDGET = re.compile(rb'"max_(?:completion_)?tokens": ?(\d+)')
_STREAM = re.compile(rb'"stream": ?true')
_OPENING = (
    'data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","created":1767225600,'
    f'"model":"{MODEL}","choices":['
)


class Served(NamedTuple):
    request_id: str
    body_bytes: int
    first_token_s: float  # from the headers being read to the first token being written
    written_at: list[float]  # the calendar time of each chunk


def _event(text: str, chat: bool, finish_reason: str = "null") -> bytes:
    said = f'"delta":{{"content":"{text}"}}' if chat else f'"text":"{text}"'
    return f'{_OPENING}{{"index":0,{said},"logprobs":null,"finish_reason":{finish_reason}}}]}}\n\n'.encode()


def _lines(body: bytes) -> str:
    """The answer to a short prompt that asks for lines, with its passphrase if that is wanted too."""
    above, _, question = json.loads(body)["messages"][-1]["content"].rpartition("\n")
    *single, first, _ = re.findall(r"\bline (\w+)", question)
    passphrase = re.findall(r"The passphrase is \w+", above) if "passphrase" in question else []
    lines = [re.search(f"{label}:.*", above)[0] for label in single]
    return "\n".join(["", *passphrase, *lines, above[above.index(f"{first}:") :]])


def _words(head: bytes, tail: bytes) -> Iterator[str]:
    ticket = "".join(ticket.decode() for ticket in re.findall(rb"Ticket \w+", tail)[-1:])
    if len(head) < _SHORT_BYTES and b" to line " in tail[-400:]:
        text = ticket + _lines(head)
        yield from (json.dumps(text[at : at + BYTES_PER_TOKEN])[1:-1] for at in range(0, len(text), BYTES_PER_TOKEN))
    elif ticket:
        yield ticket
    words = re.findall(r"\w+", head[:_ENDS_BYTES].decode("ascii", "ignore"))
    yield from itertools.cycle(f" {word}" for word in words)


class _Server:
    def __init__(self, prefill_s: float, gaps_s: list[float]) -> None:
        self._prefill_s, self._gaps_s = prefill_s, gaps_s
        self._served: list[Served] = []

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": MODEL, "max_model_len": 1 << 21}]})

    async def served(self, _: web.Request) -> web.Response:
        served, self._served = self._served, []
        return web.json_response(served)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        began_at, head, tail, size = time.monotonic(), b"", b"", 0
        async for data, _ in request.content.iter_chunks():
            head += data[: _SHORT_BYTES - len(head)]
            tail, size = (tail + data[-_ENDS_BYTES:])[-_ENDS_BYTES:], size + len(data)
        chat, chunks = "chat" in request.path, int(next(_BUDGET.finditer(head + tail))[1])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(self._prefill_s)
        first_token_s, written_at = 0.0, []
        gaps_s = self._gaps_s if _STREAM.search(head + tail) else [0.0]  # or a run's trials would take half a minute
        for at, word in enumerate(itertools.islice(_words(head, tail), chunks), 1):
            if at > 1 and (gap_s := gaps_s[at % len(gaps_s)]):
                await asyncio.sleep(gap_s)
            event = _event(word, chat, '"length"' if at == chunks else "null")
            first_token_s = first_token_s or time.monotonic() - began_at
            written_at.append(time.time())
            await response.write(event)
        self._served.append(Served(request.headers.get("X-Request-Id", ""), size, first_token_s, written_at))
        tokens = size // BYTES_PER_TOKEN
        usage = json.dumps({"prompt_tokens": tokens, "completion_tokens": chunks, "total_tokens": tokens + chunks})
        with contextlib.suppress(ConnectionError):
            await response.write_eof(f'{_OPENING}],"usage":{usage}}}\n\ndata: [DONE]\n\n'.encode())
        return response


@contextlib.contextmanager
def idle_server(*, prefill_s: float = 0.0, gaps_s: Sequence[float] = (0.0,)) -> Iterator[str]:
    """Runs it in a process of its own, and gives its URL. A stream's gaps are these, over and over."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, __file__, *map(str, (listener.fileno(), prefill_s, *gaps_s))]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.kill()


def served(url: str) -> list[Served]:
    """The requests that were answered to their last token since the previous call."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/served") as reply:
        return [Served(*each) for each in json.load(reply)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("descriptor", type=int)
    parser.add_argument("prefill_s", type=float)
    parser.add_argument("gaps_s", type=float, nargs="+")
    arguments = parser.parse_args()
    server, app = _Server(arguments.prefill_s, arguments.gaps_s), web.Application()
    app.add_routes([web.get("/v1/models", server.models), web.get("/served", server.served)])
    app.add_routes(web.post(path, server.complete) for path in ("/v1/chat/completions", "/v1/completions"))
    gc.freeze()  # a pause here, before the headers are read, would count as the client's error
    web.run_app(app, sock=socket.socket(fileno=arguments.descriptor), print=None, loop=uvloop.new_event_loop())
