"""The dashboards' queries and the alert rules, on a real Prometheus that scrapes runs on the lab."""

import asyncio
import contextlib
import json
import signal
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.grafana import TOKEN, Grafana
from support.labs import SMALL, journal_of, lab, rows_of
from support.prometheus import prometheus
from support.runs import wait_until, write_yaml
from support.scribe import Scribe

import firedamp
from firedamp.commands.watch.period import LongProbe
from firedamp.report.monitoring import grafana as client
from firedamp.report.monitoring.annotations import Annotator
from firedamp.report.monitoring.exporter import exporting
from firedamp.report.monitoring.metrics import Metrics
from firedamp.runner.events import Watcher, Watchers

pytestmark = pytest.mark.real

SHORT_GAME_DAY = [
    {"kind": "kill", "role": "prefill", "at": "40%", "for": "2s"},
    {"kind": "force-rejections", "overlap": True, "at": "1%", "for": "1s", "rejections": ["pool", "context"]},
]
TOTALS = {
    "Forbidden": ["forbidden"],
    "Useful": ["useful"],
    "Refused": ["refused"],
    "Unproven": ["unproven"],
    "Cancelled": ["cancelled"],
    "Unsent or lost": ["unsent", "lost"],
}


def empty(dashboard):
    return [title for title, shown in dashboard.items() if not shown]


@contextlib.contextmanager
def monitored(server, grafana):
    """Yields a watcher that tells them both, and ends only once each has heard how the run ended."""
    user, metrics = Watcher(), Metrics()
    with (
        exporting(("127.0.0.1", server.metrics_port), user, metrics),
        contextlib.closing(Annotator(client.Grafana(grafana.url, timeout_s=60), user, close_within_s=60)) as annotator,
    ):
        yield Watchers(user, metrics, annotator)
        wait_until(lambda: server.values("sum(firedamp_runs_total) > 0"))


@pytest.mark.parametrize("plan", [None, pytest.param("game-day", marks=pytest.mark.slow)])
def test_a_game_day_fills_every_panel_with_the_run_folders_counts(tmp_path, monkeypatch, plan):
    plan = plan or write_yaml(tmp_path / "short-game-day.yaml", faults=SHORT_GAME_DAY)
    monkeypatch.setenv("GRAFANA_TOKEN", TOKEN)
    with prometheus(tmp_path) as server, Grafana() as grafana:
        with lab(tmp_path, *SMALL, "--keys=4", "--decode-nodes=1", "--defect=stale-pages") as engine:
            wait_until(server.is_scraping)
            options = {"target": engine.target, "chaos": plan, "sharing": "everyone", "out": tmp_path / "run"}
            with monitored(server, grafana) as watcher:
                summary, folder = firedamp.run(
                    "soak", duration=6, seed=0, ray="off", yes=True, watcher=watcher, **options
                )
        wait_until(lambda: server.values("up == 0") and server.alerts())  # the endpoint has gone
        counted = server.values("last_over_time(firedamp_requests_total[1h]) > 0", "role", "outcome")
        assert counted == Counter((row["role"], row["outcome"]) for row in rows_of(folder))
        for name in "soak", "game-day":
            shown = server.dashboard(name)
            assert empty(shown) == []
            for title, outcomes in TOTALS.items():
                assert shown[title] == {title: [sum(summary.outcomes.get(outcome, 0) for outcome in outcomes)]}
            failing = {found.kind: found for found in summary.findings if found.severity == "fail"}
            assert shown["Failing findings"].keys() == failing.keys()
            assert shown["Failing findings"]["over_limit_answered"] == [failing["over_limit_answered"].count]
        assert {cause for cause, rates in shown["Refusals"].items() if max(rates)} <= summary.refusals.keys()
        assert max(shown["Faults"]["kill"]) == 1
        assert server.alerts() - {"FiredampRecallLost"} == {"FiredampForbiddenAnswer"}
        assert "FiredampRecallLost" not in server.alerts() or "recall_lost" in failing

    struck = {entry["fault"] for entry in journal_of(folder) if entry["event"] == "injecting"}
    regions = grafana.tagged("fault")
    assert sorted(region["text"].partition(",")[0] for region in regions) == sorted(struck)
    assert all(region["timeEnd"] > region["time"] for region in regions)
    marked = sorted(tuple(annotation["tags"][2:]) for annotation in grafana.tagged("finding"))
    assert marked == sorted((found.kind, found.severity) for found in summary.findings)


def test_corrupt_output_raises_its_alert(tmp_path):
    with prometheus(tmp_path) as server, contextlib.closing(Scribe("late-salad")) as scribe:
        wait_until(server.is_scraping)
        load = {"requests": 8, "prompt_tokens": 400, "output_tokens": 128, "no_floor": True, "ray": "off"}
        with exporting(("127.0.0.1", server.metrics_port), Watcher(), metrics := Metrics()):
            firedamp.run(target=scribe.url, out=tmp_path / "run", watcher=metrics, **load)
            wait_until(lambda: server.values('firedamp_known_answers_total{damage="garbage"} > 0') and server.alerts())
            assert server.alerts() == {"FiredampCorruptOutput"}
            assert "right" in server.dashboard("on-call")["Known answers"]


def customer(url, number, words):
    content = f"Customer {number} writes. " + "The parcel was left at the side door on a wet day. " * (words // 11)
    body = {"model": "lab", "messages": [{"role": "user", "content": content}], "max_tokens": 16}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)["usage"]["prompt_tokens"]


@contextlib.contextmanager
def customers(url):
    """Fills the pools with unmarked text, and then keeps sending more."""
    stop = threading.Event()

    def keep_sending():
        for number in range(100, 1100):
            if stop.wait(0.3):
                return
            customer(url, number, 1000)

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(lambda number: customer(url, number, 22_000), range(3))) > 65536
        sending = pool.submit(keep_sending)
        try:
            yield
        finally:
            stop.set()
        sending.result()


class Until(Watcher):
    """Stops a watch once a condition has come true, or failed to. It is looked at in a thread of its own."""

    def __init__(self, condition):
        self._condition = condition
        self.short_probes = 0

    def watch(self, server, tmp_path, url, **load):
        stated = write_yaml(tmp_path / "target.yaml", url=url, allow=["long-probe"])
        wait_until(server.is_scraping)
        with ThreadPoolExecutor() as pool:
            self._looking = self._pending = pool.submit(self._condition)
            flags = {"metrics": server.metrics_port, "out": tmp_path / "runs", "ray": "off", "yes": True}
            return firedamp.watch(target=stated, watcher=self, **load, **flags), self._looking.result()

    def pulse(self, pulse):
        self.short_probes = pulse.counts["answers", "returned"] + pulse.counts["answers", "missed"]

    def update(self, *_):
        if self._pending and self._pending.done():
            self._pending = None
            signal.raise_signal(signal.SIGINT)


def test_the_incident_raises_the_alert_within_a_minute_of_the_first_long_probe(tmp_path, monkeypatch):
    def fired():
        wait_until(lambda: server.values('ALERTS{alertname="FiredampForbiddenAnswer", alertstate="firing"}'), 180)
        return time.time()

    def overwrite_our_pages():
        wait_until(lambda: until.short_probes)
        customer(engine.url, 99, 33_000)

    async def after_the_customers(probe, driver):
        """On a busy service they have used the pages of our own calibration again before the long probe comes."""
        if not overwritten:
            overwritten.append(await asyncio.to_thread(overwrite_our_pages))
        return await play(probe, driver)

    play, until, overwritten = LongProbe.play, Until(fired), []
    monkeypatch.setattr(LongProbe, "play", after_the_customers)
    flags = "--defect=stale-pages", "--hide-pool", "--prefill-nodes=1", "--decode-nodes=1"
    with prometheus(tmp_path) as server, lab(tmp_path, *SMALL, *flags) as engine, customers(engine.url):
        watched, fired_at = until.watch(server, tmp_path, engine.url, rate=0.02)
        assert server.values("last_over_time(firedamp_watch_pool_tokens[1h])") == {}
        assert max(server.dashboard("on-call")["Last forbidden answer"]["last"]) > 0
    assert watched.verdict == "fail"
    rows = [row for summary in tmp_path.glob("runs/*/summary.json") for row in rows_of(summary.parent)]
    first = min((row for row in rows if row["sent_by"] == "long-probe"), key=lambda row: row["sent_at"])
    assert (first["outcome"], first["findings"], first["marks"]) == ("forbidden", ["too_fast"], [])
    assert first["server_request_id"] in engine.leaked()
    delay_s = fired_at - first["sent_at"].timestamp()
    print(f"The alert fired {delay_s:.1f} s after the first long probe.")
    assert delay_s < 60


def test_a_healthy_lab_fills_the_on_call_panels_and_raises_only_what_is_true(tmp_path):
    """Its pool is 65% of its context, and it refuses what doesn't fit."""

    def settled():
        wait_until(lambda: server.values('firedamp_watch_long_probes_total{result="refused"} > 0'), 180)
        wait_until(lambda: server.values("increase(firedamp_useful_requests_total[1m]) > 0"))
        wait_until(lambda: server.values("increase(firedamp_floor_margin_ratio_count[1m]) > 0"))
        # A round of the rules that began after all that.
        since, rounds = time.time(), 'ALERTS{alertname="FiredampPoolBelowContext", alertstate="firing"}'
        wait_until(lambda: server.values(f"timestamp({rounds}) > {since}"))
        return server.dashboard("on-call")

    with prometheus(tmp_path) as server, lab(tmp_path, *SMALL, "--prefill-nodes=1", "--decode-nodes=1") as engine:
        _, shown = Until(settled).watch(server, tmp_path, engine.url, rate=1, prompt_tokens=32_000)  # with a floor
        assert server.alerts() == {"FiredampPoolBelowContext"}
    assert empty(shown) == []
    assert (shown["Last forbidden answer"], shown["Recall"]) == ({"last": [0]}, {"lost": [0]})
    assert all(0 <= age_s < 180 for (age_s,) in shown["Probe's last heartbeat"].values())
