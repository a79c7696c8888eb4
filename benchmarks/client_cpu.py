"""Client CPU for each extra 1M-token request: Firedamp, on Ray, against a bare aiohttp client posting a ready body.

Each client runs twice against a loopback server that does no work, with a small and a large number of requests. The
difference in CPU time over its whole process tree, divided by the difference in requests, leaves start-up out.
Exits 1 if Firedamp costs six times as much as the bare client, or more.
"""

import argparse
import asyncio
import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web

PROMPT_TOKENS = 1 << 20
BYTES_PER_TOKEN = 4
CHUNKS = 16
AT_ONCE = 2
MAX_RATIO = 6


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "idle", "max_model_len": 2 * PROMPT_TOKENS}]})


async def _chat(request: web.Request) -> web.StreamResponse:
    """Answers with the ticket and the prompt's first words, so that the client has marks to find and judge."""
    head = tail = b""
    async for data in request.content.iter_any():
        head, tail = head or data[:600], (tail + data[-600:])[-600:]
    ticket = re.search(rb"Ticket \w+", tail)
    words = [ticket[0].decode() if ticket else "", *(f" {word}" for word in re.findall(r"\w+", head.decode()))]
    events = [{"choices": [{"delta": {"content": "".join(words[at * 4 : at * 4 + 4])}}]} for at in range(CHUNKS)]
    usage = {"prompt_tokens": (request.content_length or 0) // BYTES_PER_TOKEN, "completion_tokens": CHUNKS}
    events.append({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for data in *map(json.dumps, events), "[DONE]":
        await response.write(f"data: {data}\n\n".encode())
    return response


def serve(descriptor: int) -> None:
    app = web.Application()
    app.add_routes([web.get("/v1/models", _models), web.post("/v1/chat/completions", _chat)])
    web.run_app(app, sock=socket.socket(fileno=descriptor), print=None, loop=uvloop.new_event_loop())


async def bare(url: str, requests: int) -> None:
    body = json.dumps({"messages": [{"role": "user", "content": "abc " * PROMPT_TOKENS}], "stream": True}).encode()
    waiting = iter(range(requests))

    async def slot(session: aiohttp.ClientSession) -> None:
        for _ in waiting:
            async with session.post(f"{url}/v1/chat/completions", data=body) as response:
                async for _data in response.content.iter_any():
                    pass

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(slot(session) for _ in range(AT_ONCE)))


def tree_cpu_s(command: list[str]) -> float:
    """Sampled, since `getrusage` misses most of Ray's processes."""
    used: dict[psutil.Process, float] = {}
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        ended = process.status() == psutil.STATUS_ZOMBIE
        for member in process, *process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                used[member] = sum(member.cpu_times()[:2])
        if ended:
            break
        time.sleep(0.1)
    if status := process.wait():
        raise SystemExit(f"{' '.join(command)} exited with {status}")
    return sum(used.values())


def firedamp_cpu_s(url: str, requests: int, ray: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        flags = {"target": url, "requests": requests, "concurrency": AT_ONCE, "prompt-tokens": PROMPT_TOKENS}
        flags |= {"ray": ray, "workers": 1, "out": out}
        cpu_s = tree_cpu_s([sys.executable, "-m", "firedamp", "run", *(f"--{k}={v}" for k, v in flags.items())])
        if json.loads(Path(out, "summary.json").read_text())["outcomes"]["useful"] < requests:
            raise SystemExit("some requests were not judged useful, so the figure would mean nothing")
        return cpu_s


def measure(few: int, many: int, ray: str) -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        me = [sys.executable, __file__]
        server = subprocess.Popen([*me, f"--serve={listener.fileno()}"], pass_fds=[listener.fileno()])
        try:
            bare_s = [tree_cpu_s([*me, f"--bare={url}", f"--many={count}"]) for count in (few, many)]
            firedamp_s = [firedamp_cpu_s(url, count, ray) for count in (few, many)]
        finally:
            server.terminate()
    bare_ms, firedamp_ms = (1000 * (large - small) / (many - few) for small, large in (bare_s, firedamp_s))
    print(f"bare aiohttp {bare_ms:.2f} ms, Firedamp {firedamp_ms:.2f} ms, ratio {firedamp_ms / bare_ms:.1f}")
    return int(firedamp_ms >= MAX_RATIO * bare_ms)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--few", type=int, default=200)
    parser.add_argument("--many", type=int, default=4200)
    parser.add_argument("--ray", default="local")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--bare", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.serve)
    elif arguments.bare:
        uvloop.run(bare(arguments.bare, arguments.many))
    else:
        sys.exit(measure(arguments.few, arguments.many, arguments.ray))
