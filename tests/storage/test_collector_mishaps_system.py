"""Whole runs in this process, whose collector or folder meets with trouble at a chosen moment."""

import asyncio

import pytest
from support.killing import check_against, stored
from support.mock import Mock

import firedamp
from firedamp.drive import collector as collecting
from firedamp.drive import collector_handle, outbox
from firedamp.drive.collector import Collector
from firedamp.drive.protocols import WorkerLost

SMALL = {"requests": 4, "concurrency": 2, "prompt_tokens": 400, "no_floor": True, "ray": "off"}


@pytest.fixture
def mock():
    with Mock() as mock:
        yield mock


def test_a_collector_that_is_lost_as_it_closes_leaves_each_request_once(tmp_path, monkeypatch, mock):
    close, accept = Collector.close, Collector.accept

    async def close_and_die(collector):
        monkeypatch.setattr(Collector, "close", close)
        await close(collector)
        raise WorkerLost

    async def accept_and_confirm_nothing(collector, rows, claim):  # as with the last batches of any run
        await accept(collector, rows, claim)
        return 0

    monkeypatch.setattr(Collector, "close", close_and_die)
    monkeypatch.setattr(Collector, "accept", accept_and_confirm_nothing)
    summary, folder = firedamp.run(target=mock.url, out=tmp_path / "run", **SMALL)
    check_against(mock, stored(folder))
    assert (summary.verdict, [gap.part for gap in summary.gaps]) == ("pass", ["collector"])


def test_a_part_that_goes_missing_during_a_run_denies_it_a_pass(tmp_path, monkeypatch, mock):
    close = Collector.close

    async def tidy_up_and_close(collector):
        min(tmp_path.glob("run/requests/*.parquet")).unlink()
        return await close(collector)

    monkeypatch.setattr(collecting, "PART_ROWS", 1)
    monkeypatch.setattr(Collector, "close", tidy_up_and_close)
    summary, folder = firedamp.run(target=mock.url, out=tmp_path / "run", **SMALL)
    lacking = f"its folder holds {len(stored(folder))} rows of the {len(mock.requests)} written"
    (reason,) = summary.missing_evidence
    assert (summary.verdict, reason.startswith(f"The run was cut short: {lacking}.")) == ("inconclusive", True)


@pytest.mark.parametrize("moment", ["load", "close"])
def test_a_collector_that_freezes_ends_the_run(tmp_path, monkeypatch, mock, moment):
    frozen = []

    def freezing(method):
        async def call(collector, *arguments, **keywords):
            if frozen or (mock.workload if moment == "load" else method.__name__ == "close"):
                frozen.append(collector._committer.cancel())
                await asyncio.sleep(10)
                pytest.fail("the run still waits for its collector")
            return await method(collector, *arguments, **keywords)

        return call

    for method in Collector.accept, Collector.progress, Collector.close:
        monkeypatch.setattr(Collector, method.__name__, freezing(method))
    monkeypatch.setattr(outbox, "UNSTORED_FOR_S", 1.5)
    monkeypatch.setattr(collector_handle, "_ANSWER_WITHIN_S", 0.1)
    monkeypatch.setattr(collector_handle, "_MOST_UNANSWERED", 2)
    summary, _ = firedamp.run(target=mock.url, out=tmp_path / "run", **SMALL)
    assert (summary.verdict, summary.complete) == ("inconclusive", False)
    assert "The run was cut short: the collector" in " ".join(summary.missing_evidence)


def test_the_testers_own_error_shows_no_key(tmp_path, monkeypatch, mock):
    async def fail(*_):
        raise ValueError("bad header: Bearer sk-very-secret")

    monkeypatch.setenv("KEY", "sk-very-secret")
    monkeypatch.setattr("firedamp.drive.sources.Workload.play", fail)
    summary, folder = firedamp.run(target=mock.url, api_key_env="KEY", out=tmp_path / "run", **SMALL)
    assert "Bearer [key]" in " ".join(summary.missing_evidence)
    assert "sk-very-secret" not in (folder / "run.json").read_text()
