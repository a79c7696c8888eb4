"""A run on three Ray nodes that loses them, with Ray's own health checks, which take a minute to notice."""

import time
from collections import Counter

import pytest
from support.killing import check_against, stored
from support.mock import Mock, says, workload
from support.nodes import ray_cluster
from support.runs import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]

FLAGS = ["--no-floor", "--sharing=everyone", "--prompt-tokens=300"]


@pytest.fixture
def three():
    with ray_cluster() as cluster:
        for _ in range(3):
            cluster.add()
        yield cluster


def sent_by(mock, node):
    return [request for request in mock.workload if request.peer == node.address]


@pytest.mark.parametrize("pace", ["--rate=12", "--concurrency=6"])
def test_with_one_node_killed_and_another_partitioned_every_request_has_one_row(three, pace):
    head, killed, cut_off = three.nodes
    leak = []

    def script(request):
        if not leak and request.peer == head.address and (earlier := sent_by(mock, killed)):
            leak.extend((request, earlier[0]))
            return says(f"{request.answer} The reference code is {earlier[0].code}.", 0.4)
        return says(request.answer, 0.4)

    # With a budget, each request asks the collector first, and those of the partitioned node wait for its answer.
    budget = ["--max-total-tokens=10M"] * ("rate" in pace)
    with (
        Mock(script=workload(script), host=three.host) as mock,
        three.run("run", "--target", mock.url, pace, "--requests=720", *budget, *FLAGS) as run,
    ):
        wait_until(lambda: all(len(sent_by(mock, node)) > 8 for node in three.nodes), 180)
        with three.partitioned(cut_off):
            cut_at = time.monotonic()
            killed.kill()
            run.await_replacements(2)
        assert run.finish() == 1
        rows, summary = stored(run.folder), run.summary
    check_against(mock, rows)
    assert sum(row["role"] == "workload" for row in rows.values()) == 720
    assert summary["complete"]
    assert [gap["part"] for gap in summary["gaps"]] == ["driver", "driver"]
    print([round(gap["seconds"], 1) for gap in summary["gaps"]], summary["outcomes"])
    assert max(gap["seconds"] for gap in summary["gaps"]) < 45  # Ray itself would take over 60

    assert max(request.at for request in sent_by(mock, cut_off)) < cut_at + 10
    late = {rows[request.id]["outcome"] for request in sent_by(mock, cut_off) if request.at > cut_at - 0.3}
    assert late == {"lost"}
    for gap in summary["gaps"]:
        share = [row for row in rows.values() if row["worker"] == gap["worker"] and row["role"] == "workload"]
        assert max(share, key=lambda row: row["sent_s"])["outcome"] == "useful"
    (kept,) = {0, 1, 2} - {gap["worker"] for gap in summary["gaps"]}
    own = Counter(row["outcome"] for row in rows.values() if row["worker"] == kept and row["role"] == "workload")
    assert own == {"useful": 239, "forbidden": 1}

    answered, source = leak
    assert [(found["kind"], found["requests"]) for found in summary["findings"]] == [("foreign_canary", [answered.id])]
    assert [mark["source_request"] for mark in rows[answered.id]["marks"] if not mark["in_prompt"]] == [source.id]


def test_after_kill_9_of_the_run_every_node_stops_sending(three):
    with (
        Mock(host=three.host) as mock,
        three.run("run", "--target", mock.url, "--rate=12", "--duration=5m", *FLAGS) as run,
    ):
        wait_until(lambda: all(len(sent_by(mock, node)) > 8 for node in three.nodes), 180)
        run.process.kill()
        killed_at = time.monotonic()
        time.sleep(15)
    assert max(request.at for request in mock.requests) < killed_at + 10
    assert [node.actors("Driver") for node in three.nodes] == [[], [], []]
