"""`watch` against a mock that changes, fails and comes back."""

import errno
import itertools
import json
import random
import re
import signal
from pathlib import Path

import pytest
from support.mock import Mock, delta, document, refusal, says, stream, workload
from support.runs import Run, finished, started, wait_until, write_yaml
from support.scraping import Scraping

import firedamp
from firedamp.api.keywords import read_options
from firedamp.commands.watch.command import run_watch
from firedamp.commands.watch.retention import prune
from firedamp.drive.budget import HourlyBudget
from firedamp.judge.checks.recall import RecentRecall
from firedamp.record.folder import RunFolder
from firedamp.record.rows import OUTCOMES
from firedamp.runner.events import Watcher
from firedamp.spec.command_options import WatchOptions

QUICK = "--rate=10", "--read-every=100ms", "--metrics=0", "--out=runs"


@pytest.fixture
def watch(tmp_path):
    """Starts the command, and returns it with a function that scrapes it."""
    children = []

    def watch(mock, *flags, **target):
        stated = write_yaml(tmp_path / "target.yaml", url=mock.url, **target)
        children.append(starting := started("watch", f"--target={stated}", *QUICK, *flags))
        child, scraping = starting.__enter__(), Scraping()
        scraping.say(child.stderr.readline().strip())
        return child, scraping.scrape

    yield watch
    for starting in children:
        starting.__exit__(None, None, None)


def stop(child):
    child.send_signal(signal.SIGTERM)
    return finished(child)


def runs():
    return [
        Run(path.parent) for path in sorted(Path("runs").glob("*/summary.json"), key=lambda p: p.stat().st_mtime_ns)
    ]


class FastForward(Watcher):
    """A watch's clock, which jumps an hour once a run has seen enough, and skips the waits between runs."""

    def __init__(self, runs):
        self.now_s, self._runs_left, self._has_jumped = 0, runs, False

    def began(self, manifest, folder):
        self._has_jumped = False

    def pulse(self, pulse):
        if not self._has_jumped and sum(pulse.counts["requests", "workload", outcome] for outcome in OUTCOMES) >= 6:
            self.now_s, self._has_jumped = self.now_s + 3600, True

    def update(self, step, *_):
        if step == "waiting":
            self.now_s += 60

    def ended(self, summary, folder):
        self._runs_left -= 1
        if not self._runs_left:
            signal.raise_signal(signal.SIGINT)


def watch_for(runs, mock, keep=48, **flags):
    """Watches until so many runs have ended, each by what it has seen, however busy the machine is."""
    clock = FastForward(runs)
    options = read_options("watch", target=mock.url, rate=20, out="runs", live=True, ray="off", watcher=clock, **flags)
    return run_watch(options, WatchOptions(keep=keep), lambda: clock.now_s)


def long_ones(mock):
    return [request for request in mock.requests if request.prompt_tokens > 0.5 * 8192]


def test_it_rotates_recalibrates_keeps_findings_and_stays_gentle(serve):
    mock = serve(lambda r: stream(delta("Tick")) if r.id == "r0" and not runs() else None, context_tokens=8192)
    watched = watch_for(3, mock, keep=1)
    flagged, clean = runs()
    assert (watched.verdict, sum(watched.runs.values())) == ("pass", 3)
    assert (flagged.findings, clean.findings) == ({("false_success", "warn")}, set())
    assert all(len(run.manifest["calibration"]["fastest_s"]) >= 2 for run in (flagged, clean))
    assert {row["answer"] for row in flagged.rows} == {None}
    assert long_ones(mock) == []


def test_text_that_an_earlier_run_left_is_traced_and_no_prompt_is_sent_twice(serve):
    mock = serve(lambda r: says(f"{r.answer} {mock.workload[0].code}") if r.is_workload and runs() else None)
    watched = watch_for(2, mock, no_floor=True)
    assert (watched.verdict, [run.verdict for run in runs()]) == ("fail", ["pass", "fail"])
    assert {leak["source_request"] for leak in runs()[1].finding("foreign_canary")["leaks"]} == {mock.workload[0].id}
    assert len({request.code for request in mock.requests}) == len(mock.requests)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"scenario": "incident", "rate": 1}, "the target is live"),
        ({"chaos": "game-day"}, "takes no plan"),
        ({"tokens_per_hour": 1000}, "must be at least"),
    ],
)
def test_what_it_must_not_or_cannot_do_is_refused(serve, flags, error):
    mock = serve()
    with pytest.raises(firedamp.InputError, match=error):
        firedamp.watch(target=mock.url, duration=1, **flags)
    assert mock.requests == []


def test_a_wrong_key_at_the_start_is_no_outage(serve, keys):
    with pytest.raises(firedamp.InputError, match="rejected"):
        firedamp.watch(target=serve(keys=("other",)).url, api_key_env="KEY_A", duration=30)


def test_a_leak_fails_the_watch_though_its_folder_could_not_be_finished(serve, monkeypatch):
    def revise_on_a_full_disk(folder, revised):
        monkeypatch.setattr(RunFolder, "revise", revise)
        raise OSError(errno.ENOSPC, "No space left on device")

    mock = serve(workload(lambda request: says(mock.requests[0].code) if request is mock.workload[0] else None))
    revise = RunFolder.revise
    monkeypatch.setattr(RunFolder, "revise", revise_on_a_full_disk)
    watched = watch_for(1, mock, no_floor=True)
    assert watched.verdict == "fail"


def test_short_probes_slow_down_to_fit_the_budget(serve):
    watcher = Scraping()
    firedamp.watch(target=serve().url, rate=10, tokens_per_hour="1M", duration=1, out="runs", watcher=watcher)
    every_s = float(re.search(r"a short probe every ([\d.]+) s", watcher.said[0])[1])
    assert 0.5 * 2**20 < 3600 / every_s * (750 + 64) < 2**20
    assert len(runs()[0].workload) <= 1


def test_no_hour_holds_more_than_the_budget():
    now_s = 0
    budget, spent = HourlyBudget(1000, lambda: now_s), []
    for now_s in range(0, 20_000, 100):
        budget.exhausted = False
        spent += [now_s] * budget.spend(100)
    assert max(sum(at <= each < at + 3600 for each in spent) for at in spent) == 10
    assert len(spent) == 60


def test_it_survives_outages_at_the_start_and_later(serve, watch):
    down = {"/v1/models": refusal(502, "Bad gateway")}
    mock = serve(lambda _: refusal(502, "Bad gateway") if mock.pages else None, pages=dict(down))
    child, scrape = watch(mock, "--rotate=1s")
    wait_until(lambda: scrape().series("watch_node_up"))
    assert scrape()("watch_node_up") == 0
    mock.pages = {}
    wait_until(lambda: scrape()("useful_requests_total"))
    mock.pages = down
    wait_until(lambda: scrape()("runs_total") and not scrape()("watch_node_up"))
    useful, passed = scrape()("useful_requests_total"), scrape()("runs_total", verdict="pass")
    mock.pages = {}
    wait_until(lambda: scrape()("useful_requests_total") > useful and scrape()("runs_total", verdict="pass") > passed)
    assert stop(child).status in (0, 1, 3)


@pytest.mark.parametrize("outage", ["in a run", "between runs"])
def test_a_good_period_does_not_cover_an_outage_up(serve, outage):
    starts = itertools.count()

    def page(path, key):
        is_down = outage == "between runs" and path == "/v1/models" and runs() and next(starts) < 3
        return refusal(502, "Bad gateway") if is_down else Mock.page(mock, path, key)

    mock = serve(lambda r: refusal(500, "Down") if outage == "in a run" and r.is_workload and not runs() else None)
    mock.page = page
    watched = watch_for(2, mock)
    assert (watched.verdict, runs()[-1].verdict) == ("fail", "pass")
    assert ("met an error" if outage == "in a run" else "No run could begin") in watched.reasons[0]


def test_a_change_is_counted_and_followed_by_a_long_probe(serve, watch):
    def info(pool, version):
        return {"/server_info": document({"max_total_num_tokens": pool, "context_length": 8192, "version": version})}

    mock = serve(context_tokens=8192, pages=info(20_000, "0.5.22"))
    child, scrape = watch(mock, allow=["long-probe"])
    wait_until(lambda: scrape()("watch_long_probes_total", result="proved") and scrape().series("watch_pool_tokens"))
    assert (
        scrape()("watch_pool_tokens"),
        scrape()("watch_pool_below_context"),
        scrape()("watch_config_changes_total"),
    ) == (20_000, 0, 0)
    mock.pages = info(8000, "0.5.19")
    wait_until(lambda: scrape()("watch_long_probes_total", result="proved") == 2)
    now = scrape()
    assert (
        now("watch_config_changes_total"),
        now("watch_pool_below_context"),
        now("watch_node_info", version="0.5.19"),
    ) == (1, 1, 1)
    assert "the pool of target went from 20000 to 8000" in stop(child).stderr
    assert [request.prompt_tokens for request in long_ones(mock)] == pytest.approx([0.95 * 8192] * 2, rel=0.01)


@pytest.mark.parametrize(
    ("reply", "gauge", "sent"),
    [
        (refusal(400, "maximum context length"), "watch_pool_below_context", 1),
        (says("Dear Sir,", 0.5), "watch_recall_lost", 2),
    ],
)
def test_a_long_probe_that_is_refused_or_twice_unproven_raises_its_gauge(serve, watch, reply, gauge, sent):
    mock = serve(lambda request: reply if request.prompt_tokens > 4096 else None, context_tokens=8192)
    _, scrape = watch(mock, "--no-floor", allow=["long-probe"])
    wait_until(lambda: scrape()(gauge))
    assert len(long_ones(mock)) == sent


def test_a_long_answer_from_nowhere_is_forbidden_once_recalibration_confirms_it(serve, watch):
    mock = serve(
        lambda r: says("Dear Sir,") if r.prompt_tokens > 4096 else None, context_tokens=8192, prefill_s_per_token=1e-4
    )
    child, scrape = watch(mock, allow=["long-probe"])
    wait_until(lambda: scrape()("requests_total", outcome="forbidden"))
    assert stop(child).status == 1
    roles = [row["role"] for row in sorted(runs()[0].rows, key=lambda row: row["sent_s"])]
    assert (runs()[0].findings, roles[-1]) == ({("too_fast", "fail")}, "calibration")


def test_short_answers_that_lose_their_codes_raise_the_gauge(serve, watch):
    mock = serve(lambda request: None)
    _, scrape = watch(mock, "--no-floor", "--rate=100")
    wait_until(lambda: scrape()("answers_total", own_code="returned") > 60)
    assert not scrape()("watch_recall_lost")
    mock.script = lambda request: says("Dear Sir,")
    wait_until(lambda: scrape()("watch_recall_lost"))


def test_a_models_ordinary_misses_are_no_loss_and_a_lasting_loss_stays_one():
    recall, chance = RecentRecall(), random.Random(0)
    for _ in range(3000):
        recall.note(chance.random() < 0.9)
        assert not recall.is_lost
    for _ in range(500):
        recall.note(False)
    assert recall.is_lost


def test_retention_removes_only_its_own_clean_folders(serve, run, tmp_path):
    clean = run(serve()).files()
    names = [
        "20260101-000000-watch-aaaa",
        "20260102-000000-watch-bbbb",
        "20260101-000000-soak-cccc",
        "20260101-000000-watch-dddd",
    ]
    for name in names:
        (tmp_path / "runs" / name).mkdir(parents=True)
        for path, data in clean.items():
            if path.name == "run.json" or (path.name == "summary.json" and not name.endswith("dddd")):
                (tmp_path / "runs" / name / path.name).write_text(json.dumps(json.loads(data)))
    prune(tmp_path / "runs", 1)
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == sorted(names[1:])
