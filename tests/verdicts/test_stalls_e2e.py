"""A driver that really stands still: its process is stopped while the target answers."""

import signal
import time

import pytest
from support.mock import SILENCE, says, stream, workload
from support.runs import Run, finished, started, wait_until


@pytest.fixture
def stalled(serve, scenario, tmp_path):
    """Four requests, whose replies are sent only once the tester has been stopped."""

    def stalled(stall_s, reply, *flags, **fields):
        stopped = []

        def script(request):
            wait_until(lambda: stopped)
            return reply(request)

        mock, out = serve(workload(script)), tmp_path / "run"
        with started("run", scenario(**fields), "--target", mock.url, "--out", out, "--no-floor", *flags) as child:
            wait_until(lambda: len(mock.workload) == 4)
            child.send_signal(signal.SIGSTOP)
            stopped.append(True)
            time.sleep(stall_s)
            child.send_signal(signal.SIGCONT)
            return finished(child), Run(out)

    return stalled


def test_a_quick_target_is_not_blamed_and_the_run_says_why_it_cannot_pass(stalled):
    objectives = [{"first_token": "2s", "total": "2s"}]
    output, run = stalled(3.2, lambda request: says(request.answer), "--deadline", "3s", objectives=objectives)
    assert (output.status, run.findings, run.outcomes) == (3, set(), {"useful"})
    assert "The tester fell behind on 4 of 4 requests" in run.missing
    assert "the tester fell behind" in run.not_covered
    assert "Warning: the tester fell behind" in output.text
    assert min(row["stalled_s"] for row in run.workload) > 3
    assert min(row["total_s"] for row in run.workload) > 3  # since the stall is taken off it


def test_a_slow_target_a_hang_and_a_leak_are_still_found(stalled):
    seen = []

    def reply(request):
        seen.append(request)
        if (turn := seen.index(request)) == 0:
            return stream(SILENCE)
        return says(f"{request.answer} {seen[0].code}") if turn == 1 else says(request.answer, after_s=2.5)

    output, run = stalled(1.2, reply, "--deadline", "4s", objectives=[{"first_token": "1s"}])
    assert (output.status, {kind for kind, _ in run.findings}) == (1, {"objective_missed", "hang", "foreign_canary"})
