"""Locust's side of `firedamp locust`, which starts it. docs/commands.md says how to use it.

A user here sends nothing itself, and knows no key or prompt. It asks the run for one more request of the scenario and
waits until that has ended. The run marks, sends, judges and stores it, and then hands the result to Locust's
statistics. `src/firedamp/commands/locust/link.py` is the other end of the line.
"""

import csv
import io
import itertools
import json
import os
import signal
import socket
import sys
from collections import Counter
from typing import Any

import flask
import gevent
from gevent.event import Event
from gevent.queue import Queue
from locust import User, events, stats, task
from locust.env import Environment
from werkzeug.datastructures import ImmutableMultiDict

if "FIREDAMP_LINK" not in os.environ:
    print(
        "This locustfile needs a Firedamp run to mark and judge its requests. Start both with:\n"
        "    firedamp locust [SCENARIO] --target TARGET [--headless --users N --run-time D]",
        file=sys.stderr,
    )
    sys.exit(2)

# The outcomes side by side take the place of Locust's one failure rate. Reset and Host do nothing here.
BANNER = """
<style>#firedamp { padding: 10px 24px; font: 16px/1.5 sans-serif; color: #fff; white-space: pre-wrap }</style>
<div id="firedamp"></div>
<script>
  const banner = document.getElementById("firedamp");
  async function refresh() {
    try {
      const { lines, failing } = await (await fetch("firedamp")).json();
      banner.textContent = lines.join("\\n");
      banner.style.background = failing ? "#b3261e" : "#263238";
      setTimeout(refresh, 500);
    } catch {
      banner.textContent += "\\nThe session has ended. Its verdict is in the terminal.";
    }
  }
  refresh();
  new MutationObserver(() => {
    for (const label of document.querySelectorAll("header p, header button")) {
      if (label.textContent === "Failures") label.parentElement.style.display = "none";
      if (label.textContent === "Reset") label.style.display = "none";
    }
    for (const field of document.querySelectorAll("input[name=host]")) field.readOnly = true;
  }).observe(document.body, { childList: true, subtree: true });
</script>
"""


class Run:
    """The line to the run. It has greenlets of its own, so that a user who is stopped breaks no message off."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.target = environment.host
        self.progress: dict[str, Any] = {"step": "starting", "faults": [], "findings": []}
        self.replies: dict[int, Queue[float]] = {}  # by user
        self._socket = socket.socket(fileno=int(os.environ["FIREDAMP_LINK"]))
        self._outbox: Queue[dict[str, Any]] = Queue()
        self._ended = Event()
        self._quitting = False
        gevent.spawn(self._write)
        gevent.spawn(self._read)

    def tell(self, kind: str, **fields: object) -> None:
        self._outbox.put({"kind": kind, **fields})

    def quit(self, **_: object) -> None:
        """Stays until the requests in flight have been counted."""
        self._quitting = True
        self.tell("quit")
        self._ended.wait()

    def _write(self) -> None:
        web_ui = self.environment.web_ui
        while web_ui and not (web_ui.server and web_ui.server.started):
            gevent.sleep(0.01)
        ready = {"kind": "ready", "port": web_ui.server.server_port if web_ui else 0}
        for message in itertools.chain([ready], self._outbox):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _read(self) -> None:
        try:
            for line in self._socket.makefile("rb"):
                self._hear(json.loads(line))
        finally:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._ended.set()
            if not self._quitting:
                os.kill(os.getpid(), signal.SIGTERM)

    def _hear(self, message: dict[str, Any]) -> None:
        match message["kind"]:
            case "done" if message["user"] in self.replies:
                self.replies[message["user"]].put(message["wait_s"])
            case "progress":
                self.progress = message
                count(message["entries"])
            case "stop":
                gevent.spawn(self.environment.runner.stop)
            case "settle":
                take_back(self.environment.stats, message["replaces"])
                count(message["entries"])
                self.tell("statistics", table=as_table(self.environment.stats), csv=as_csv(self.environment))


def count(entries: list[dict[str, Any]]) -> None:
    for entry in entries:
        events.request.fire(
            request_type=entry["role"],
            name=entry["name"],
            response_time=entry["first_token_ms"],
            response_length=entry["answer_chars"],
            exception=entry["failure"],
            context={},
        )


def take_back(statistics: stats.RequestStats, name: str) -> None:
    """Removes the rows of this name, which hold failures with no time."""
    for key in [key for key, entry in statistics.entries.items() if entry.name == name]:
        requests = statistics.entries.pop(key).num_requests
        statistics.total.num_requests -= requests
        statistics.total.num_none_requests -= requests
        statistics.total.num_failures -= requests
    statistics.errors = {key: error for key, error in statistics.errors.items() if error.name != name}


def keep_every_count(statistics: stats.RequestStats) -> None:
    """Locust forgets on New and on Reset. The run does not, and a forbidden answer must stay in sight."""
    statistics.clear_all = statistics.reset_all = lambda: None


def as_table(statistics: stats.RequestStats) -> list[str]:
    lines = [f"{'Locust counted':<24}{'requests':>9}   first token in ms: p50, p95, p99"]
    for entry in stats.sort_stats(statistics.entries):
        timed = entry.num_requests > entry.num_none_requests
        times = ", ".join(f"{entry.get_response_time_percentile(share):,.0f}" for share in (0.5, 0.95, 0.99) if timed)
        lines.append(f"{f'{entry.method} {entry.name}':<24}{entry.num_requests:>9,}   {times}".rstrip())
    return lines


def as_csv(environment: Environment) -> str:
    text = io.StringIO()
    stats.StatsCSV(environment, stats.PERCENTILES_TO_REPORT).requests_csv(csv.writer(text))
    return text.getvalue()


def extend_page(app: flask.Flask, run: Run) -> None:
    @app.get("/firedamp")
    def headline() -> dict[str, object]:
        counts = Counter(dict.fromkeys(("useful", "refused", "forbidden", "unproven"), 0))
        for entry in run.environment.stats.entries.values():
            counts[entry.name] += entry.num_requests
        progress = run.progress
        state = [f"Firedamp on {run.target}: {progress['step']}", *(f"fault {name}" for name in progress["faults"])]
        lines = [
            "    ".join(f"{name} {number:,}" for name, number in counts.items()),
            "    ".join(progress["findings"]),
            f"{', '.join(state)}. Response times are times to the first token.",
        ]
        failing = any(finding.endswith("(fail)") for finding in progress["findings"])
        return {"lines": list(filter(None, lines)), "failing": failing}

    @app.before_request
    def keep_host() -> None:
        """Another host would redirect nothing, but Locust would show it as the one under test."""
        if "host" in flask.request.form:
            flask.request.form = ImmutableMultiDict(flask.request.form.to_dict() | {"host": run.target})

    @app.after_request
    def add_banner(response: flask.Response) -> flask.Response:
        if flask.request.path == "/":
            response.set_data(response.get_data(as_text=True).replace("<body>", f"<body>{BANNER}", 1))
        return response


class Client(User):
    """Has one request open at a time. The scenario says whose it is."""

    run_line: Run
    _numbers = itertools.count()

    def on_start(self) -> None:
        self.number = next(self._numbers)
        self.run_line.replies[self.number] = Queue()

    @task
    def ask(self) -> None:
        self.run_line.tell("ask", user=self.number)
        gevent.sleep(self.run_line.replies[self.number].get())  # to think, to back off, or as Retry-After asks

    def on_stop(self) -> None:
        del self.run_line.replies[self.number]
        self.run_line.tell("left", user=self.number)


@events.init.add_listener
def connect(environment: Environment, **_: object) -> None:
    run = Client.run_line = Run(environment)
    events.quitting.add_listener(run.quit)
    keep_every_count(environment.stats)
    if environment.web_ui:
        extend_page(environment.web_ui.app, run)
