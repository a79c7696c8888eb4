"""Who gets a last scrape, and what the metrics make of a pulse."""

import contextlib
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from msgspec.structs import replace
from support import tiny
from support.runs import wait_until
from support.scraping import Scraping

from firedamp.report.monitoring.annotations import Annotator
from firedamp.report.monitoring.exporter import exporting
from firedamp.report.monitoring.metrics import Metrics
from firedamp.runner.events import RunStatus, Watcher


class Listening(Watcher):
    def __init__(self):
        self.said = []

    def say(self, message):
        self.said.append(message)

    def scrape_as(self, agent):
        headers = {"User-Agent": agent, "X-Prometheus-Scrape-Timeout-Seconds": "10"}
        request = urllib.request.Request(self.said[0].removeprefix("Metrics: "), headers=headers)
        with urllib.request.urlopen(request, timeout=30) as response:
            return response.read()


def test_each_prometheus_gets_a_last_scrape_even_if_it_has_come_only_once():
    watcher = Listening()

    def command():
        with exporting(("127.0.0.1", 0), watcher, Metrics()):
            watcher.scrape_as("one")
            watcher.scrape_as("two")

    with ThreadPoolExecutor() as pool:
        running = pool.submit(command)
        wait_until(lambda: running.done() or len(watcher.said) == 2)
        assert b"firedamp_runs_total" in watcher.scrape_as("one")
        assert not running.done()
        assert b"firedamp_runs_total" in watcher.scrape_as("two")
        running.result(30)


def test_a_scraper_that_has_come_twice_is_awaited_for_two_of_its_intervals():
    watcher, now_s = Scraping(), [0]

    def command(ends_after_s):
        with exporting(("127.0.0.1", 0), watcher, Metrics(), clock=lambda: now_s[0]):  # the watcher scrapes at once
            now_s[0] += 30
            watcher.scrape()
            now_s[0] += ends_after_s

    command(ends_after_s=62)
    assert len(watcher.said) == 1
    with ThreadPoolExecutor() as pool:
        running = pool.submit(command, ends_after_s=1)
        wait_until(lambda: running.done() or "last scrape" in watcher.said[-1])
        assert watcher.scrape()("runs_total") == 0
        running.result(30)


def test_a_person_who_looked_once_is_not_waited_for():
    with exporting(("127.0.0.1", 0), watcher := Scraping(), Metrics()):
        assert watcher.first("runs_total") == 0
    assert len(watcher.said) == 1


def values(metrics, name):
    samples = [sample for family in metrics.collect() for sample in family.samples if sample.name == f"firedamp_{name}"]
    return {"".join(sample.labels.values()): sample.value for sample in samples if sample.value}


def test_node_faults_count_under_their_kind():
    metrics = Metrics()
    metrics.pulse(RunStatus(Counter(), 0, ["kill-prefill-1", "kill-decode-2", "saturate-kv-3"], {}))
    assert values(metrics, "active_faults") == {"kill": 2, "saturate-kv": 1}


def test_an_events_time_moves_only_when_its_count_does():
    metrics, began_at = Metrics(), time.time()
    metrics.pulse(RunStatus(Counter({("unconfirmed",): 1, ("findings", "hang", "warn"): 0}), 0, [], {}))
    assert (
        values(metrics, "last_forbidden_timestamp_seconds") == values(metrics, "last_finding_timestamp_seconds") == {}
    )
    counts = Counter({("requests", "probe", "forbidden"): 1, ("findings", "foreign_canary", "fail"): 1})
    metrics.pulse(RunStatus(counts, 0, [], {}))
    first = values(metrics, "last_forbidden_timestamp_seconds")[""]
    metrics.pulse(RunStatus(counts.copy(), 0, [], {}))
    assert values(metrics, "last_forbidden_timestamp_seconds") == {"": first}
    assert values(metrics, "last_finding_timestamp_seconds") == {"foreign_canary": first}
    assert first >= began_at


def test_a_folder_that_cannot_be_read_again_costs_no_run_its_verdict(tmp_path):
    summary = tiny.summary([tiny.record(prompt_tokens=70_000, own_code=False)])
    metrics = Metrics()
    metrics.ended(summary, tmp_path)
    samples = [sample for family in metrics.collect() for sample in family.samples if sample.value]
    assert {"verdict": "fail"} in [sample.labels for sample in samples]
    assert {"kind": "over_limit_answered", "severity": "fail"} in [sample.labels for sample in samples]

    grafana = SimpleNamespace(url="http://grafana", annotate=lambda *_: 1)
    with contextlib.closing(Annotator(grafana, Watcher())) as annotator:
        annotator.ended(replace(summary, faults=["any"]), tmp_path)
