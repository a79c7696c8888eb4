"""Runs the benchmarks that have bounds. They need the machine to themselves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.components import require
from support.llama import llama_server

pytestmark = [pytest.mark.slow, pytest.mark.ray, pytest.mark.timeout(3600)]

PEERS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "firedamp-ci/peers")


def status_of(benchmark, *flags):
    return subprocess.run([sys.executable, Path(__file__).parents[2] / "benchmarks" / benchmark, *flags]).returncode


def test_client_cpu_is_within_its_bounds_beside_the_peers():
    require((PEERS / "installed").exists(), "vllm-rs or aiperf")
    assert status_of("client_cpu.py", "--peers", PEERS, "--clients", "firedamp", "vllm-rs", "bare") == 0


def test_first_tokens_and_gaps_are_within_their_bound_of_the_servers_own():
    assert status_of("timing.py") == 0


def test_medians_agree_with_the_peers_on_a_scripted_server():
    require((PEERS / "installed").exists(), "vllm-rs or aiperf")
    assert status_of("agreement.py", "--peers", PEERS) == 0


def test_medians_agree_with_the_peers_on_llama_cpp():
    require((PEERS / "installed").exists(), "vllm-rs or aiperf")
    with llama_server(keys=(), slots=1, flags=["--no-cache-prompt", "--cache-ram", "0"]) as server:
        flags = "--url", server.url, "--model=smol", "--tokenizer", PEERS.with_name("smol"), "--peers", PEERS
        assert status_of("agreement.py", *flags, "--prompt-tokens=300", "--at-once=1", "--requests=9") == 0


def test_a_run_starts_soon_and_a_driver_holds_thousands_of_streams():
    assert status_of("start_up.py") == 0


def test_sessions_are_within_their_bounds_of_cpu_and_memory():
    assert status_of("sessions.py") == 0
