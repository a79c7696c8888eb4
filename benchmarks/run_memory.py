"""Whether a run's memory is flat: its whole process tree after a million requests, against after 100,000.

Memory is the summed proportional set size of anonymous and shared pages. Mapped code is left out, since its share
depends on what else the machine runs. The collector's memory rises and falls with each Parquet part, so each figure is
the mean over the 50,000 requests before its mark, which is at least one whole cycle. Needs Linux.
Exits 1 if the second figure is over 10% above the first.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import re
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

CYCLE_REQUESTS = 50_000
MOST_GROWTH = 0.10
WORKERS = 4
AT_ONCE = 64
PROMPT_TOKENS = 128
SAMPLE_EVERY_S = 1.0

_HEAD = b"HTTP/1.1 %s\r\nContent-Type: %s\r\nContent-Length: %d\r\n\r\n"
_MODELS = b'{"data": [{"id": "idle", "max_model_len": 4096}]}'
_STREAM = (
    b'data: {"choices": [{"delta": {"content": "%s, which is all that there is to say."}, "finish_reason": "stop"}], '
    b'"usage": {"prompt_tokens": %d, "completion_tokens": 32}}\n\ndata: [DONE]\n\n'
)


class Sample(NamedTuple):
    served: int
    megabytes: Counter[str]  # by process


class Idle(asyncio.Protocol):
    """Answers each prompt with its ticket, in one write."""

    def __init__(self, served: Synchronized) -> None:
        self._served, self._unread = served, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._unread += data
        head, ended, body = self._unread.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not ended or (length and len(body) < int(length[1])):
            return
        self._unread = b""
        if head.startswith(b"POST /v1/chat/completions "):
            self._served.value += 1
            ticket = re.search(rb"Ticket \w+", body)
            status, kind, reply = (
                b"200 OK",
                b"text/event-stream",
                _STREAM % (ticket[0] if ticket else b"", len(body) // 4),
            )
        elif head.startswith(b"GET /v1/models "):
            status, kind, reply = b"200 OK", b"application/json", _MODELS
        else:
            status, kind, reply = b"404 Not Found", b"text/plain", b""
        self._transport.write(_HEAD % (status, kind, len(reply)) + reply)


def serve(listener: socket.socket, served: Synchronized) -> None:
    async def main() -> None:
        server = await asyncio.get_running_loop().create_server(lambda: Idle(served), sock=listener)
        await server.serve_forever()

    uvloop.run(main())


def tree_megabytes(run: psutil.Process) -> Counter[str]:
    megabytes: Counter[str] = Counter()
    for member in run, *run.children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", Path(f"/proc/{member.pid}/smaps_rollup").read_text())
            name = "run" if member == run else member.name().partition(".")[0]
            megabytes[name] += sum(map(int, sizes)) * 1024 / 1e6
    return megabytes


def sampled_run(url: str, served: Synchronized, requests: int, ray: str) -> list[Sample]:
    with tempfile.TemporaryDirectory() as out:
        flags = {"target": url, "requests": requests, "concurrency": AT_ONCE, "prompt-tokens": PROMPT_TOKENS}
        flags |= {"ray": ray, "workers": WORKERS, "out": out}
        command = [sys.executable, "-m", "firedamp", "run", "--no-floor", *(f"--{k}={v}" for k, v in flags.items())]
        samples = []
        with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stdout=log, stderr=log) as run:
            while run.poll() is None:
                samples.append(Sample(served.value, tree_megabytes(run)))
                if len(samples) > 1 and samples[-1].served // CYCLE_REQUESTS > samples[-2].served // CYCLE_REQUESTS:
                    show(samples, samples[-1].served // CYCLE_REQUESTS * CYCLE_REQUESTS)
                time.sleep(SAMPLE_EVERY_S)
            if run.returncode:
                log.seek(0)
                raise SystemExit(f"{log.read()[-3000:]}\nthe run exited with {run.returncode}")
        if json.loads(Path(out, "summary.json").read_text())["outcomes"]["useful"] < requests:
            raise SystemExit("some requests were not judged useful, so the figure would mean nothing")
        return samples


def cycle_before(samples: list[Sample], mark: int) -> Counter[str]:
    cycle = [sample.megabytes for sample in samples if mark - CYCLE_REQUESTS <= sample.served < mark]
    return Counter({name: statistics.fmean(each[name] for each in cycle) for name in set().union(*cycle)})


def show(samples: list[Sample], mark: int) -> None:
    mean = cycle_before(samples, mark)
    parts = ", ".join(f"{name} {size:.0f}" for name, size in sorted(mean.items()) if size >= 1)
    print(f"{mark:>9,} requests: {mean.total():.0f} MB ({parts})", flush=True)


def measure(few: int, many: int, ray: str) -> int:
    served = multiprocessing.Value("q", lock=False)
    with socket.create_server(("127.0.0.1", 0), backlog=4 * AT_ONCE) as listener:
        server = multiprocessing.Process(target=serve, args=(listener, served), daemon=True)
        server.start()
        try:
            samples = sampled_run(f"http://127.0.0.1:{listener.getsockname()[1]}", served, many, ray)
        finally:
            server.terminate()
    early, late = (cycle_before(samples, mark).total() for mark in (few, many))
    early_peak, peak = (max(each.megabytes.total() for each in samples if each.served < n) for n in (few, 2 * many))
    ending = max(sample.megabytes.total() for sample in samples if sample.served >= many)
    print(f"{early:.0f} MB at {few:,} requests, {late:.0f} MB at {many:,}: {late / early - 1:+.1%}")
    print(f"peaks: {early_peak:.0f} MB up to {few:,}, {peak:.0f} MB in all, {ending:.0f} MB while closing and judging")
    return int(late > (1 + MOST_GROWTH) * early)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--few", type=int, default=100_000)
    parser.add_argument("--many", type=int, default=1_000_000)
    parser.add_argument("--ray", default="local")
    arguments = parser.parse_args()
    sys.exit(measure(arguments.few, arguments.many, arguments.ray))
