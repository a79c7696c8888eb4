import json
import signal
from collections import Counter

import pytest
from support.killing import stored
from support.labs import journal_of
from support.mock import Mock, document, says, workload
from support.runs import Run, cli, finished, started, wait_until, write_yaml
from support.traces import session, turn, weka

import firedamp
from firedamp.spec.errors import InputError

FLAGS = ["--no-floor", "--sharing=everyone", "--prompt-tokens=300"]


def stop(mock, requests, sign, *arguments):
    """Starts a run, and ends it once the target has seen so many of its workload in all."""
    with started("run", *arguments) as child:
        wait_until(lambda: len(mock.workload) >= requests)
        child.send_signal(sign)
        return finished(child)


def test_a_run_that_is_killed_and_then_stopped_carries_on_and_shows_its_gaps(tmp_path):
    phases = [{"name": "open", "rate": 25, "requests": 80}, {"name": "closed", "concurrency": 4, "requests": 60}]
    scenario, out = write_yaml(tmp_path / "scenario.yaml", phases=phases), tmp_path / "run"
    with Mock(script=workload(lambda request: says(request.answer, 0.1))) as mock:
        stop(mock, 50, signal.SIGKILL, scenario, "--target", mock.url, "--out", out, "--workers=2", *FLAGS)
        assert (cli("report", out).status, Run(out).summary["complete"]) == (3, False)
        before = stored(out)
        assert (
            stop(
                mock,
                len(mock.workload) + 80 - sum(row["phase"] == "open" for row in before.values()) + 15,
                signal.SIGTERM,
                "--resume",
                out,
            ).status
            == 3
        )
        done = cli("run", "--resume", out)
    run, rows = Run(out), stored(out)
    assert Counter(row["phase"] for row in run.workload) == {"open": 80, "closed": 60}
    assert len({request.id for request in mock.requests}) == len(mock.requests)
    assert len({request.code for request in mock.workload}) == len(mock.workload)
    assert all(rows[request]["outcome"] == row["outcome"] for request, row in before.items())
    assert sorted(row["due_s"] for row in run.workload if row["phase"] == "open")[-1] == pytest.approx(79 / 25)
    assert run.summary["complete"] and not run.findings
    assert [gap["part"] for gap in run.summary["gaps"]] == ["run", "run"]
    assert " ".join(done.text.split()).count("a gap of") == (out / "report.html").read_text().count("a gap of") == 2
    with pytest.raises(InputError, match="it ran to its end"):
        firedamp.run(resume=out, ray="off")


def test_a_finding_from_before_the_gap_stands_and_a_fault_that_was_cut_short_is_done_again(tmp_path):
    down, out = tmp_path / "down", tmp_path / "run"
    commands = {"pause": {"inject": f"touch {down}", "undo": f"rm -f {down}", "verify": f"test ! -e {down}"}}
    nodes = [{"name": "a", "role": "engine", "commands": commands}, {"name": "b", "role": "engine"}]
    faults = [
        {"kind": "pause", "role": "engine", "at": at, "for": span} for at, span in (("0s", "0.1s"), ("20%", "70%"))
    ]
    plan = write_yaml(tmp_path / "plan.yaml", rest="0s", faults=faults)

    def leaks_once(request):
        return says(request.answer + f" The reference code is {mock.requests[0].code}." * (len(mock.workload) == 1))

    with Mock(script=workload(leaks_once), context_tokens=4096) as mock:
        target = write_yaml(tmp_path / "target.yaml", url=mock.url, nodes=nodes)
        flags = ["--target", target, "--chaos", plan, "--rate=10", "--duration=4s", "--yes", "--out", out, *FLAGS]
        with started("run", *flags) as child:
            wait_until(
                lambda: (out / "run.json").exists() and (out / "faults.jsonl").read_text().count('"injected"') == 2
            )
            child.terminate()
            finished(child)
        with pytest.raises(InputError, match="needs consent"):
            firedamp.run(resume=out, ray="off")
        summary = firedamp.run(resume=out, ray="off", yes=True).summary
    assert Counter(entry["fault"] for entry in journal_of(out) if entry["event"] == "injected") == {
        "pause-engine-1": 1,
        "pause-engine-2": 2,
    }
    assert (summary.verdict, summary.complete, summary.not_undone, down.exists()) == ("fail", True, [], False)
    assert [fault.took_effect for fault in summary.faults] == [True, True]


def replay_in_part(mock, trace, out):
    with started("run", "--target", mock.url, "--trace", trace, "--out", out, *FLAGS[:2]) as child:
        wait_until(
            lambda: (out / "segments").exists() and any(row["role"] == "workload" for row in stored(out).values())
        )
        child.terminate()
        finished(child)


def test_a_trace_carries_on_from_its_next_row(tmp_path):
    trace, out = tmp_path / "trace.jsonl", tmp_path / "run"
    rows = [{"timestamp": 50 * at, "input_length": 300, "output_length": 40, "hash_ids": [at]} for at in range(40)]
    trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Mock() as mock:
        replay_in_part(mock, trace, out)
        assert len(Run(out).workload) < 40
        firedamp.run(resume=out, ray="off")
    assert sorted(round(1000 * row["due_s"]) for row in Run(out).workload) == [row["timestamp"] for row in rows]


def test_a_folder_of_sessions_carries_on_unless_its_files_have_changed(tmp_path):
    turns = [turn(at / 8, range(8 + at)) for at in range(16)]
    folder, out = weka(tmp_path / "sessions", a=session(*turns), b=session(*turns[:3:2])), tmp_path / "run"
    with Mock() as mock:
        replay_in_part(mock, folder, out)
        assert len(Run(out).workload) < 18
        (folder / "a.json").rename(folder / "c.json")
        with pytest.raises(InputError, match="sessions has changed since the run began"):
            firedamp.run(resume=out, ray="off")
        (folder / "c.json").rename(folder / "a.json")
        firedamp.run(resume=out, ray="off")
    due_s = [*(at / 8 for at in range(16)), 0.53125, 0.78125]
    assert sorted(row["due_s"] for row in Run(out).workload) == sorted(due_s)


def test_what_cannot_be_resumed_is_refused_and_left_as_it_is(tmp_path):
    out = tmp_path / "run"
    with Mock(pages={"/version": document({"version": "1"})}) as mock:
        with started("run", "--target", mock.url, "--rate=20", "--duration=1m", "--out", out, *FLAGS) as child:
            wait_until(lambda: mock.workload)
            with pytest.raises(InputError, match="is still running"):
                firedamp.run(resume=out, ray="off")
            child.terminate()
            finished(child)
        files, sent = Run(out).files(), len(mock.requests)
        with pytest.raises(InputError, match="beside it, give only"):
            firedamp.run(resume=out, ray="off", rate=5)
        with pytest.raises(InputError, match="belongs to `run` and `hunt` alone"):
            firedamp.plan(resume=out)
        mock.pages["/version"] = document({"version": "2"})
        with pytest.raises(InputError, match="version was 1, and is now 2"):
            firedamp.run(resume=out, ray="off")
        assert (Run(out).files(), len(mock.requests)) == (files, sent)
        Run(out).parts[0].unlink()
        with pytest.raises(InputError, match="holds 0 rows of the"):
            firedamp.run(resume=out, ray="off")
