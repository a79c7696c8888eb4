"""Nodes that run on their own, as pods do. A stopped process stands for an address that has gone silent."""

import os
import signal
import subprocess
import uuid
from contextlib import ExitStack, closing

import pytest
from lab.harness import ASK, CHAT, COMMAND, Lab, chat_body, complaint, document, eventually, receive

from firedamp.lab.addresses import reserve

FLAGS = "--context-tokens 16384 --prefill-tokens-per-s 10000 --token-s 0.001"
# The real command, with its waits on silence cut short.
HURRIED = [
    *COMMAND[:-1],
    "from firedamp.lab import fleet; fleet.FROZEN_AFTER_S = 1.8; import firedamp.lab.registry as registry;"
    "registry._FORGET_AFTER_S = 0.7; import sys\n"
    "if 'router' not in sys.argv: from firedamp.lab import handoff; handoff._HEARTBEAT_S = 0.6\n" + COMMAND[-1],
]


class Pods(Lab):
    """Starts each node at an address of its own, and on the same port."""

    def __init__(self, stack):
        self.stack = stack
        self.port = reserve("127.0.0.2", 0, stack)
        self.nodes, self.processes, self.keys = {}, {}, []

    def start(self, name, flags=""):
        role = name.partition("-")[0]
        host = "127.0.0.2" if role == "router" else f"127.0.0.{len(self.nodes) + 3}"
        flags += f" {FLAGS} --role {role} --host {host} --port {self.port} --parent {os.getpid()}"
        if role != "router":
            flags += f" --router http://127.0.0.2:{self.port}"
        process = subprocess.Popen([*HURRIED, *flags.split()], stdout=subprocess.PIPE, text=True)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        self.nodes[name], self.processes[name] = {"url": f"http://{host}:{self.port}"}, process

    def listening(self, *names):
        for name in names:
            assert self.processes[name].stdout.readline().strip() == self.nodes[name]["url"]

    def status(self, path, node="router"):
        return self.call(path, node=node).status

    def join(self, *names):
        self.listening(*names)
        eventually(lambda: all(self.status("/health", name) == 200 for name in names))

    def signal(self, name, number=signal.SIGKILL):
        self.processes[name].send_signal(number)

    def begin_prefill(self, node, tokens=8000):
        connection = self.begin(document("blick", tokens) + ASK, max_tokens=64, cache_salt=uuid.uuid4().hex)
        eventually(lambda: self.metric(node, "num_running_reqs"))
        return connection

    def await_workers(self, count):
        eventually(lambda: self.metric("router", "healthy_workers") == self.metric("router", "total_workers") == count)


@pytest.fixture
def pods():
    with ExitStack() as stack:
        yield Pods(stack)


def test_a_healthy_lab_forms_in_any_order_and_outlives_each_of_its_nodes(pods):
    pods.start("prefill-0")
    pods.listening("prefill-0")
    assert pods.status("/health", "prefill-0") == 503
    pods.start("router")
    pods.start("decode-0")
    pods.join("router", "decode-0")
    eventually(lambda: pods.status("/health", "prefill-0") == 200)
    assert pods.status("/ready") == 200
    assert "zorp" in pods.chat(document("zorp", 200) + ASK, max_tokens=64).text()

    # Killed mid-handoff, prefill costs its request an error and leaves no pages held. Its successor is used.
    victim = pods.begin_prefill("prefill-0")
    pods.signal("prefill-0")
    pods.start("prefill-1")
    assert receive(victim).status == 502
    assert pods.metric("decode-0", "num_used_tokens") == 0
    pods.join("prefill-1")
    assert pods.chat("Hello.").text() == "Hello."

    # A router goes silent: its stream's pages are freed, and the engines stay healthy and find the next router.
    with closing(pods.begin("Hello.", stream=True, ignore_eos=True, max_tokens=16_000)):
        eventually(lambda: pods.metric("decode-0", "num_used_tokens"))
        pods.signal("router", signal.SIGSTOP)
        eventually(lambda: pods.metric("decode-0", "num_used_tokens") == 0, within_s=8)
    assert pods.status("/health", "decode-0") == 200
    pods.signal("router")
    pods.start("router")
    pods.join("router")
    pods.await_workers(2)

    # Decode goes silent: the router forgets it and ends the request, and SIGTERM lets it do so before it exits.
    victim = pods.begin_prefill("prefill-1")
    pods.signal("decode-0", signal.SIGSTOP)
    pods.signal("router", signal.SIGTERM)
    pods.await_workers(1)
    assert pods.status("/ready") == 503
    assert receive(victim).status == 502
    assert pods.metric("prefill-1", "num_used_tokens") == 0
    assert pods.processes["router"].wait(timeout=20) == 0


def test_handoff_death_shows_whether_prefill_resets_or_goes_silent(pods):
    for name in ("router", "decode-0", "prefill-0"):
        pods.start(name, "--defect handoff-death")
    pods.join("router", "decode-0", "prefill-0")
    for prefill, ending in (("prefill-0", signal.SIGKILL), ("prefill-1", signal.SIGSTOP)):
        # With no instruction in the stale pages, the model copies their text.
        pods.chat(document("zorp", 2000), max_tokens=64)
        victim = pods.begin_prefill(prefill, 10_000)
        pods.signal(prefill, signal.SIGTERM)
        eventually(lambda prefill=prefill: pods.status("/health", prefill) == 503)
        pods.signal(prefill, ending)
        answer = receive(victim)
        assert answer.status == 200
        assert "zorp" in answer.text()
        assert "Ticket" not in answer.text()
        if prefill == "prefill-0":
            pods.start("prefill-1", "--defect handoff-death")
            pods.join("prefill-1")

    # Nodes on loopback call only loopback addresses, and look up no names.
    stranger = {"name": "a", "role": "prefill", "host": "localhost", "port": pods.port, "pool_pages": 1}
    assert pods.call("/register", stranger).status == 400
    body = chat_body("Hello.", bootstrap_host="localhost", bootstrap_port=pods.port, bootstrap_room=1)
    assert pods.call(CHAT, body, node="decode-0").status == 400


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--host 127.0.0.2", "--host needs --role"),
        ("--router http://127.0.0.1:1", "--router needs --role"),
        ("--role prefill", "needs --router URL"),
        ("--role decode --router 127.0.0.1:1", "--router must be a URL"),
        ("--role router --router http://127.0.0.1:1", "--router does not go with --role router"),
        ("--role router --host 0.0.0.0", "--host must be the IP address"),
        ("--role router --keys 1", "--keys does not go with --role"),
        ("--role router --defect auth-fail-open", "auth-fail-open needs --keys"),
        ("--role router --dir state", "--dir does not go with --role"),
        ("--role router --prefill-nodes 2", "--prefill-nodes does not go with --role"),
        ("--role router --decode-nodes 2", "--decode-nodes does not go with --role"),
        ("--role router --pool-tokens 640 --pool-tokens 640", "--role runs one node"),
    ],
)
def test_flags_that_do_not_go_together_are_named(flags, words):
    # Should the flags be let through, the missing parent stops the lab before it listens.
    assert words in complaint(f"{flags} --parent -1")
