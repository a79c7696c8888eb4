"""kill -9, of a driver, the collector or the run itself, on real Ray."""

import random
import time
from collections import Counter

import pytest
from support.killing import check_against, stored, victim
from support.mock import Mock, says, workload
from support.runs import cli, wait_until, write_yaml

pytestmark = pytest.mark.ray

FLAGS = ["--no-floor", "--sharing=everyone", "--prompt-tokens=300", "--workers=2"]


def honest(request):
    return says(request.answer, 0.3)


def workload_of(rows):
    return [row for row in rows.values() if row["role"] == "workload"]


def test_lost_drivers_and_a_lost_collector_leave_one_row_a_request(tmp_path):
    phases = [{"name": "open", "rate": 20, "requests": 240}, {"name": "closed", "concurrency": 6, "requests": 150}]
    scenario, out = write_yaml(tmp_path / "scenario.yaml", phases=phases), tmp_path / "run"
    budget = "--max-total-tokens=10M"  # so that every request asks the collector first
    with (
        Mock(script=workload(honest)) as mock,
        victim(out, scenario, "--target", mock.url, "--out", out, budget, *FLAGS) as run,
    ):
        wait_until(lambda: len(mock.workload) > 20, 90)
        run.actors("Driver")[0].kill()
        run.await_replacements(1)
        run.actors("Collector")[0].kill()
        run.await_replacements(2)
        wait_until(lambda: sum(int(request.id[1:]) % 4 == 2 for request in mock.workload) > 20, 90)
        run.actors("Driver")[0].kill()
        assert run.finish() == 3
    rows = stored(out)
    check_against(mock, rows)
    assert Counter(row["phase"] for row in workload_of(rows)) == {"open": 240, "closed": 150}
    assert {row["phase"] for row in rows.values() if row["outcome"] == "lost"} == {"open", "closed"}
    last = sorted(workload_of(rows), key=lambda row: row["sent_s"])[-1]
    assert last["outcome"] == "useful"
    assert [gap["part"] for gap in run.summary["gaps"]] == ["driver", "collector", "driver"]
    assert run.summary["complete"]
    assert "unsent or lost, which is the tester's doing" in " ".join(run.summary["missing_evidence"])
    assert run.summary["findings"] == []


@pytest.mark.slow
def test_a_driver_that_falls_silent_is_replaced_and_ignored_when_it_wakes(tmp_path):
    out, pace = tmp_path / "run", ["--rate=20", "--requests=500"]
    with Mock(script=workload(honest)) as mock, victim(out, "--target", mock.url, "--out", out, *pace, *FLAGS) as run:
        wait_until(lambda: len(mock.workload) > 20, 90)
        (frozen := run.actors("Driver")[0]).suspend()
        run.await_replacements(1)
        if frozen.is_running():
            frozen.resume()
        assert run.finish() == 3
    rows = stored(out)
    check_against(mock, rows)
    (gap,) = run.summary["gaps"]
    assert len(workload_of(rows)) == 500
    assert {row["outcome"] for row in workload_of(rows) if row["worker"] != gap["worker"]} == {"useful"}
    assert {row["outcome"] for row in workload_of(rows) if row["worker"] == gap["worker"]} == {
        "useful",
        "lost",
        "unsent",
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(21))
def test_kill_9_at_a_random_moment(tmp_path, seed):
    chance, out = random.Random(seed), tmp_path / "run"
    part, leaks = ("run", "Collector", "Driver")[seed % 3], seed % 2
    pace = [chance.choice(["--rate=30", "--concurrency=8"]), "--requests=200"]

    def script(request):
        leak = f" The reference code is {mock.requests[0].code}." * (leaks and len(mock.workload) == 25)
        return says(request.answer + leak, 0.3)

    with Mock(script=workload(script)) as mock, victim(out, "--target", mock.url, "--out", out, *pace, *FLAGS) as run:
        wait_until(lambda: (out / "run.json").exists() and run.actors("Driver") and run.actors("Collector"), 90)
        time.sleep(chance.uniform(0, 7))
        (run.child if part == "run" else chance.choice(run.actors(part) or [run.child])).kill()
        killed_at = time.monotonic()
        status = run.finish()
        if was_killed := status < 0:
            time.sleep(11)
            assert all(request.at < killed_at + 10 for request in mock.requests)
            status = cli("report", out).status
            rows = stored(out)
            assert all(request.id in rows for request in mock.workload if request.at < killed_at - 5)
        else:
            rows = stored(out)
            check_against(mock, rows)
            assert len(workload_of(rows)) == 200
        outcomes = Counter(row["outcome"] for row in workload_of(rows))
        print(part, status, outcomes)
        if "foreign_canary" in run.shown:
            assert status == 1
        assert status != 0 or (outcomes["useful"] >= 198 and run.summary["complete"])
        assert status != 1 or leaks
        assert status in (0, 1, 3)
        if was_killed and not run.summary["complete"]:
            assert cli("run", "--resume", out).status in ((1,) if status == 1 else (0, 1, 3) if leaks else (0, 3))
            assert len(workload_of(stored(out))) == 200
            assert len({request.id for request in mock.requests}) == len(mock.requests)
