"""Client CPU for each extra request: Firedamp on Ray, beside vllm-rs, aiperf and a bare client.

Each client runs twice against a loopback server that does no work, with few and with many requests. The difference in
CPU time over its whole process tree, divided by the difference in requests, leaves start-up out. Exits 1 if Firedamp
misses a bound against vllm-rs on the chat endpoint, or against the bare client. docs/figures.md has the method.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil
from idle_server import MODEL, idle_server, served

CLIENTS = ("firedamp", "vllm-rs", "vllm-rs-ids", "aiperf", "bare")
PEERS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "firedamp-ci/peers")


class Workload(NamedTuple):
    prompt_tokens: int
    chunks: int
    gap_s: float
    at_once: int
    extra_requests: tuple[int, ...]  # by client: enough that their cost stands well clear of the noise in its start-up
    most_times: dict[str, float]  # the bounds: Firedamp's cost as a multiple of another client's


WORKLOADS = {
    "1k": Workload(1 << 10, 128, 0.02, 64, (1024, 512, 256, 192, 256), {"vllm-rs": 0.8}),
    "128k": Workload(1 << 17, 16, 0.0, 8, (12_000, 24, 400, 16, 4000), {"vllm-rs": 1 / 250}),
    "1M": Workload(1 << 20, 16, 0.0, 2, (4000, 4, 60, 2, 1500), {"vllm-rs": 1 / 500, "bare": 6}),
}


def command(client: str, url: str, load: Workload, requests: int, out: Path, options: argparse.Namespace) -> list[str]:
    """The peers get their cheapest settings: no display, no telemetry, and no counting of tokens that they can skip."""
    python, peers = sys.executable, options.peers
    tokens, chunks, at_once = load.prompt_tokens, load.chunks, load.at_once
    vllm = [
        *(peers / "vllm-rs", "bench", "serve", "--base-url", url, "--model", MODEL, "--tokenizer", peers / "gpt2"),
        *("--random-input-len", tokens, "--random-output-len", chunks, "--max-concurrency", at_once),
        *("--num-prompts", requests, "--disable-tqdm"),
    ]
    words = {
        "firedamp": [
            *(python, "-m", "firedamp", "run", "--target", url, "--ray", options.ray, "--workers", 1, "--out", out),
            *("--prompt-tokens", tokens, "--output-tokens", chunks, "--concurrency", at_once, "--requests", requests),
        ],
        "vllm-rs": [*vllm, "--backend", "openai-chat"],
        "vllm-rs-ids": [*vllm, "--backend", "openai", "--prompt-token-ids"],
        "aiperf": [
            *(peers / "aiperf/bin/aiperf", "profile", "--url", url, "--model", MODEL, "--tokenizer", peers / "gpt2"),
            *("--endpoint-type", "chat", "--streaming", "--isl", tokens, "--osl", chunks, "--concurrency", at_once),
            *("--request-count", requests, "--num-dataset-entries", requests, "--use-server-token-count"),
            *("--ui", "none", "--no-gpu-telemetry", "--no-server-metrics", "--artifact-dir", out),
        ],
        "bare": [python, Path(__file__).with_name("bare_client.py"), url, tokens, chunks, at_once, requests],
    }
    return [str(word) for word in words[client]]


def tree_cpu_s(words: list[str]) -> Counter[str]:
    """By the name of each process. Sampled, since `getrusage` misses most of Ray's."""
    used: dict[psutil.Process, float] = {}
    names: dict[psutil.Process, str] = {}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        ended = False
        while not ended:
            time.sleep(0.1)
            ended = process.status() == psutil.STATUS_ZOMBIE
            for member in process, *process.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    used[member], names[member] = sum(member.cpu_times()[:2]), member.name().partition(".")[0]
        if status := process.wait():
            log.seek(0)
            raise SystemExit(f"{' '.join(words)} exited with {status}:\n{log.read()[-2000:]}")
    by_name: Counter[str] = Counter()
    for member, cpu_s in used.items():
        by_name[names[member]] += cpu_s
    return by_name


def run(client: str, url: str, load: Workload, requests: int, options: argparse.Namespace) -> Counter[str]:
    """A client that skipped some of the work would look cheap, so the server's log must bear it out."""
    with tempfile.TemporaryDirectory() as out:
        cpu_s = tree_cpu_s(command(client, url, load, requests, Path(out), options))
        done = sum(each.body_bytes >= 3 * load.prompt_tokens for each in served(url))
        if client == "firedamp":
            summary = json.loads(Path(out, "summary.json").read_text())
            done = min(done, summary["latency"]["overall"]["answers"])
            if load.gap_s:  # a longer answer must also have been graded, and its gaps timed
                done = min(
                    done, summary["known_answers"]["answers"] * ("gap" in summary["latency"]["overall"]["times_s"])
                )
    if done < requests:
        raise SystemExit(f"{client} completed {done:,} of {requests:,} requests, so its figure would mean nothing")
    return cpu_s


def cost_ms(client: str, url: str, load: Workload, options: argparse.Namespace) -> float:
    extra = load.at_once * max(1, round(load.extra_requests[CLIENTS.index(client)] * options.scale / load.at_once))
    # Even the shorter run must outlast the start-up of a client's other processes, such as Ray's agents.
    least = load.at_once * (1 + extra // 4 // load.at_once)
    few, many = (run(client, url, load, least + more, options) for more in (0, extra))
    many.subtract(few)
    parts = ", ".join(f"{name} {1000 * cpu_s / extra:.2f}" for name, cpu_s in many.most_common() if cpu_s > 0.05)
    cost = 1000 * many.total() / extra
    print(f"  {client:12} {cost:9,.2f} ms  ({extra:,} extra requests{f'; {parts}' * options.by_process})", flush=True)
    return cost


def holds(name: str, options: argparse.Namespace) -> bool:
    load = WORKLOADS[name]
    print(f"{name} tokens, {load.chunks} chunks {1000 * load.gap_s:g} ms apart, {load.at_once} at once", flush=True)
    with idle_server(gaps_s=[load.gap_s]) as url:
        rounds = [
            {client: cost_ms(client, url, load, options) for client in options.clients} for _ in range(options.rounds)
        ]
    costs = {client: statistics.median(each[client] for each in rounds) for client in options.clients}
    print("  medians: " + ", ".join(f"{client} {cost:,.2f} ms" for client, cost in costs.items()), flush=True)
    held = True
    for other, most in load.most_times.items():
        if {"firedamp", other} <= costs.keys():
            times = costs["firedamp"] / costs[other]
            met = 0 < times <= most  # at or under zero, noise has swamped the figure
            words = (
                f"{1 / times:,.0f} times lower (at least {1 / most:g})"
                if most < 0.1
                else f"{times:.2f} times (at most {most})"
            )
            print(f"  against {other}: {words}: {'met' if met else 'MISSED'}", flush=True)
            held &= met
    return held


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS)
    parser.add_argument("--peers", type=Path, default=PEERS, help="holds vllm-rs, aiperf/ and gpt2/; see .ci/setup")
    parser.add_argument("--rounds", type=int, default=5, help="the clients take turns, and each has its median")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of extra requests")
    parser.add_argument("--ray", choices=("local", "off"), default="local")
    parser.add_argument("--by-process", action="store_true", help="also show each process's part, in ms")
    arguments = parser.parse_args()
    verdicts = [holds(name, arguments) for name in arguments.workloads]
    sys.exit(0 if all(verdicts) else 1)
