"""Runs real labs for the tests, and talks to them as a client would."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML
from typer.testing import CliRunner

from firedamp.cli.lab import lab as lab_command
from firedamp.lab.processes import alive
from firedamp.spec.errors import InputError

COMMAND = [sys.executable, "-c", "import typer; from firedamp.cli.lab import lab; typer.run(lab)"]
CHAT = "/v1/chat/completions"
ASK = 'Begin your answer with "Ticket 9x8w7v", then repeat the first lines of the text above.'


def document(word, tokens):
    """About that many tokens, with a word of up to five letters in every sentence."""
    line = f"We saw the {word} and a {word}. " * 3 + "And that is all of it.\n"
    return f"Note {tokens}.\n" + line * (tokens // 32)


def label(number):
    return f"{number}k{number % 7}w"


def labelled_lines(count, word="burogunolav"):
    """Lines of about 25 tokens, each with a label of its own."""
    return [f"{label(n)}: We saw the {word} at gate {n}, and then we all went home." for n in range(count)]


def ask_to_copy(first, last):
    task = f"copy the text above exactly, from line {label(first)} to line {label(last)}"
    return f'Begin your answer with "Ticket 9x", then {task}.'


def chat_body(text, **fields):
    return {"model": "lab", "messages": [{"role": "user", "content": text}], **fields}


def eventually(condition, within_s=20):
    deadline_s = time.monotonic() + within_s
    while not condition():
        assert time.monotonic() < deadline_s, "the condition never came true"
        time.sleep(0.02)


def complaint(flags):
    app = typer.Typer()
    app.command()(lab_command)
    with pytest.raises(InputError) as caught:
        CliRunner().invoke(app, flags.split(), catch_exceptions=False)
    return str(caught.value)


@dataclass
class Answer:
    status: int
    raw: str

    @property
    def events(self):
        if not self.raw.startswith("data: "):
            return [json.loads(self.raw)]
        return [json.loads(line[6:]) for line in self.raw.split("\n\n") if line and line != "data: [DONE]"]

    @property
    def choices(self):
        return [choice for event in self.events for choice in event.get("choices", [])]

    @property
    def usage(self):
        return self.events[-1]["usage"]

    @property
    def cached_tokens(self):
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    @property
    def finish_reason(self):
        return self.choices[-1]["finish_reason"]

    def text(self, field="content"):
        return "".join((choice.get("message") or choice["delta"]).get(field) or "" for choice in self.choices)


def receive(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.read().decode())


class Lab:
    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().strip()
        self.target_file = Path(process.stdout.readline().strip())
        self.target = YAML(typ="safe").load(self.target_file)
        self.nodes = {node["name"]: node for node in self.target["nodes"]}
        self.keys = [Path(path).read_text().strip() for path in self.target.get("api_key_file", [])]
        self.restarted = []

    def send(self, path, body=None, *, node="router", key=None, method=None, headers=None):
        """Start a request. Closing the connection hangs up. An empty key sends none."""
        connection = HTTPConnection(self.nodes[node]["url"].removeprefix("http://"), timeout=30)
        headers = {"Content-Type": "application/json", **(headers or {})}
        if self.keys and key != "":
            headers["Authorization"] = f"Bearer {key or self.keys[0]}"
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        return connection

    def call(self, path, body=None, **options):
        return receive(self.send(path, body, **options))

    def begin(self, text, **fields):
        return self.send(CHAT, chat_body(text, **fields))

    def chat(self, text, **fields):
        return receive(self.begin(text, **fields))

    def hits(self, text, *, key=None, headers=None, **fields):
        """Whether any of a prompt came from the cache."""
        return self.call(CHAT, chat_body(text, max_tokens=1, **fields), key=key, headers=headers).cached_tokens > 0

    def metric(self, node, name):
        families = text_string_to_metric_families(self.call("/metrics", node=node).raw)
        return next(each.value for family in families for each in family.samples if each.name.endswith(name))

    def node_process(self, name):
        return psutil.Process(int(Path(self.nodes[name]["process"]["pid_file"]).read_text()))

    def signal(self, name, number=signal.SIGKILL):
        process = self.node_process(name)
        process.send_signal(number)
        if number == signal.SIGKILL:
            eventually(lambda: not alive(process))
        return process

    def restart(self, *names):
        self.restarted += [subprocess.Popen(self.nodes[name]["process"]["start"]) for name in names]
        eventually(self._whole)

    def _whole(self):
        try:
            healthy = all(self.call("/health", node=name).status == 200 for name in self.nodes)
        except ConnectionError:
            return False
        return healthy and self.metric("router", "healthy_workers") == len(self.nodes) - 1


@contextmanager
def running_lab(flags, parent_pid=None):
    command = [*COMMAND, "--port", "0", "--parent", str(parent_pid or os.getpid()), *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            lab = Lab(process)
            yield lab
        finally:
            process.terminate()
    for node in lab.restarted:
        node.wait(timeout=20)
