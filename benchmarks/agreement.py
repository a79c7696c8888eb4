"""Firedamp's median times beside aiperf's and vllm-rs's, on one server. Exits 1 if any differs by over 5%.

With no --url, the server is one with scripted timings. The clients take turns, and each figure is the median of its
rounds. docs/latency.md gives each figure's name in the other testers.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from client_cpu import PEERS
from idle_server import MODEL, idle_server

MOST_APART = 0.05
# By our name: aiperf's, and vllm-rs's.
NAMES = {
    "first_token": ("time_to_first_token", "ttft"),
    "between_tokens": ("inter_token_latency", "tpot"),
    "gap": ("inter_chunk_latency", "itl"),
    "total": ("request_latency", "e2el"),
}


def template_tokens(url: str, model: str) -> int:
    """Firedamp counts the chat template within a prompt's length, and the others don't."""
    body = json.dumps({"model": model, "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)["usage"]["prompt_tokens"] - 1


def medians_ms(client: str, url: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    o, own_tokens = options, options.prompt_tokens - options.template_tokens
    with tempfile.TemporaryDirectory() as out:
        command = {
            "firedamp": [
                *(sys.executable, "-m", "firedamp", "run", "--target", url, "--ray=off", "--out", out, "--load-only"),
                *("--prompt-tokens", o.prompt_tokens, "--output-tokens", o.output_tokens, "--sharing=everyone"),
                *("--concurrency", o.at_once, "--requests", o.requests),
            ],
            "aiperf": [
                *(o.peers / "aiperf/bin/aiperf", "profile", "--url", url, "--model", o.model, "--streaming"),
                *("--tokenizer", o.tokenizer, "--endpoint-type", "chat", "--isl", own_tokens, "--osl", o.output_tokens),
                *("--concurrency", o.at_once, "--request-count", o.requests, "--num-dataset-entries", o.requests),
                *("--use-server-token-count", "--extra-inputs", "ignore_eos:true", "--random-seed", seed),
                *("--extra-inputs", "temperature:0"),
                *("--ui", "none", "--no-gpu-telemetry", "--no-server-metrics", "--artifact-dir", out),
            ],
            "vllm-rs": [
                *(o.peers / "vllm-rs", "bench", "serve", "--backend", "openai-chat"),
                # So it finds no /tokenize. That of llama.cpp takes another field, and its empty answer stops vllm-rs.
                *("--base-url", f"{url}/v1", "--endpoint", "/chat/completions"),
                *("--model", o.model, "--tokenizer", o.tokenizer, "--random-input-len", own_tokens, "--seed", seed),
                *("--random-output-len", o.output_tokens, "--max-concurrency", o.at_once, "--num-prompts", o.requests),
                *("--ignore-eos", "--disable-tqdm", "--percentile-metrics", "ttft,tpot,itl,e2el", "--save-result"),
                *("--temperature", 0, "--result-dir", out, "--result-filename", "result.json"),
            ],
        }[client]
        done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{client} exited with {done.returncode}:\n{(done.stdout + done.stderr)[-2000:]}")
        name = {"firedamp": "summary.json", "aiperf": "profile_export_aiperf.json", "vllm-rs": "result.json"}[client]
        result = json.loads(Path(out, name).read_text())
    if client == "firedamp":
        return {ours: 1000 * result["latency"]["overall"]["times_s"][ours]["p50"] for ours in NAMES}
    if client == "aiperf":
        return {ours: result[theirs]["p50"] for ours, (theirs, _) in NAMES.items()}
    return {ours: result[f"median_{theirs}_ms"] for ours, (_, theirs) in NAMES.items()}


def agrees(url: str, options: argparse.Namespace) -> bool:
    clients, held = ("firedamp", "aiperf", "vllm-rs"), True
    rounds = [{client: medians_ms(client, url, seed, options) for client in clients} for seed in range(options.rounds)]
    for figure in NAMES:
        ours, *theirs = (statistics.median(each[client][figure] for each in rounds) for client in clients)
        words = (f"{name} {ms:,.2f} ({ours / ms - 1:+.1%})" for name, ms in zip(clients[1:], theirs, strict=True))
        print(f"{figure}: firedamp {ours:,.2f} ms, {', '.join(words)}")
        held &= all(abs(ours / ms - 1) <= MOST_APART for ms in theirs)
    return held


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peers", type=Path, default=PEERS)
    parser.add_argument("--tokenizer", type=Path, default=PEERS / "gpt2")
    for flag, default in {"prompt-tokens": 512, "output-tokens": 32, "at-once": 4, "requests": 40, "rounds": 1}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    arguments = parser.parse_args()
    arguments.template_tokens = template_tokens(arguments.url, arguments.model) if arguments.url else 0
    scripted = idle_server(prefill_s=0.2, gaps_s=[0.01, 0.02, 0.04])
    with contextlib.nullcontext(arguments.url) if arguments.url else scripted as served_at:
        sys.exit(0 if agrees(served_at, arguments) else 1)
