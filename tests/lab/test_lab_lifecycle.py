"""Starting, stopping, and losing nodes."""

import signal
import socket
import subprocess
import sys
import uuid

import pytest
from lab.harness import ASK, complaint, document, eventually, receive, running_lab

from firedamp.lab.processes import alive

PREFILLS = ("prefill-0", "prefill-1")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    ledger = tmp_path_factory.mktemp("lab") / "ledger.jsonl"
    with running_lab(f"--context-tokens 16384 --decode-nodes 1 --prefill-tokens-per-s 5000 --ledger {ledger}") as lab:
        yield lab
    assert ledger.read_text() == ""


def begin_prefill(lab):
    """A request that takes a second to prefill, and the node that has it."""
    connection = lab.begin(
        document("zorp", 5000) + ASK, stream=True, min_tokens=64, max_tokens=64, cache_salt=uuid.uuid4().hex
    )
    busy = []
    eventually(lambda: busy.extend(name for name in PREFILLS if lab.metric(name, "num_running_reqs")) or busy)
    return connection, busy[0]


def test_a_request_outlives_its_prefill_node_and_the_last_one_is_missed_cleanly(lab):
    connection, busy = begin_prefill(lab)
    lab.signal(busy)
    assert "zorp" in receive(connection).text()
    lab.signal(next(name for name in PREFILLS if name != busy))
    assert lab.chat("Hello.").status in (502, 503)
    lab.restart(*PREFILLS)
    assert lab.chat("Hello.").text() == "Hello."


def test_a_draining_node_finishes_its_work_and_exits(lab):
    connection, busy = begin_prefill(lab)
    retries = lab.metric("router", "retries_total")
    process = lab.signal(busy, signal.SIGTERM)
    assert "zorp" in receive(connection).text()
    assert lab.metric("router", "retries_total") == retries
    eventually(lambda: not alive(process))
    lab.restart(busy)


def test_losing_decode_ends_a_stream_with_an_error_and_frees_prefill(lab):
    streaming = lab.begin("Hello.", stream=True, ignore_eos=True)
    eventually(lambda: lab.metric("decode-0", "num_running_reqs"))
    prefilling, busy = begin_prefill(lab)
    lab.signal("decode-0")
    assert receive(streaming).events[-1]["error"]["code"] == 502
    assert receive(prefilling).status == 502
    eventually(lambda: lab.metric(busy, "num_used_tokens") == 0)
    lab.restart("decode-0")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_supervisor(number):
    with running_lab("--prefill-nodes 1 --start-delay 0.1") as lab:
        assert lab.target["recover_within"] == "15.1s"
        lab.signal("prefill-0")
        lab.restart("prefill-0")
        nodes = [lab.node_process(name) for name in lab.nodes]
        lab.signal("prefill-0", signal.SIGSTOP)
        lab.process.send_signal(number)
        eventually(lambda: not any(map(alive, nodes)) and not lab.target_file.parent.exists())


def test_the_lab_follows_its_parent_out():
    with (
        subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as parent,
        running_lab("--prefill-nodes 1", parent.pid) as lab,
    ):
        parent.stdin.close()
        assert lab.process.wait(timeout=20) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--defect stale-page", "did you mean 'stale-pages'"),
        ("--context-tokens 0", "--context-tokens must be"),
        ("--host-tier-tokens -1", "--host-tier-tokens must be"),
        ("--token-s nan", "--token-s must be"),
        ("--pool-tokens 640 --pool-tokens 640 --prefill-nodes 3", "once for each"),
    ],
)
def test_senseless_flags_are_named(flags, words):
    assert words in complaint(flags)


def test_a_busy_port_or_folder_is_named(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on port" in complaint(f"--port {taken.getsockname()[1]}")
    assert "another lab" in complaint(f"--port 0 --dir {lab.target_file.parent}")
