"""Hunts on the lab: on Ray; a race; faults in episodes; a wedge and a restart. benchmarks/hunt.py has the sweeps."""

import pytest
from support.hunts import findings, hunt, script
from support.labs import SMALL, failing, journal_of, lab
from support.runs import run_api, write_yaml

import firedamp
from firedamp.lab.settings import RACES


@pytest.mark.ray
def test_a_hunt_spreads_over_ray_and_finds_the_size_of_a_page(tmp_path):
    with lab(tmp_path, *SMALL) as engine:
        run = hunt(engine.target, tmp_path / "hunt", ray="local", workers=2, duration=4, per_finding=1)
    assert failing(firedamp.rejudge(run.folder)) == {}
    assert {row["worker"] for row in run.rows if row["sent_by"] == "episode"} == {0, 1}
    geometry = run.manifest["hunt"]["geometry"]
    assert (geometry["page_tokens"], geometry["opening_tokens"]) == (64, pytest.approx(3, abs=1))


def test_an_episode_ends_a_prompt_on_a_pages_edge_and_so_meets_a_race(tmp_path):
    def verdict(prompt_tokens):
        forks = {"send": "fork", "after": "a", "stage": "answering"}
        events = [{"send": name, "request": {"output_tokens": 200}} for name in "ab"]
        events.append(forks | {"request": {"choices": 2, "prompt_tokens": prompt_tokens}})
        scenario = write_yaml(tmp_path / "fork.yaml", episode={"events": events, "plays": 5})
        return run_api(engine.target, tmp_path / str(prompt_tokens), scenario, no_floor=True).verdict

    with lab(tmp_path, *SMALL, "--defect=forked-page", "--seed=1") as engine:
        assert (verdict(512), verdict(544)) == ("fail", "pass")


def test_an_episodes_fault_is_injected_journalled_and_undone(tmp_path):
    events = [{"send": name, "request": {"prompt_tokens": 30_000}} for name in "abcd"]
    episode = {"events": events, "fault": {"kind": "kill", "role": "prefill", "at": "100ms"}, "plays": 4}
    scenario = write_yaml(tmp_path / "kill.yaml", answers="echo", episode=episode)
    with lab(
        tmp_path, "--context-tokens=65536", "--prefill-tokens-per-s=50000", "--token-s=0.001", "--defect=handoff-death"
    ) as engine:
        run = run_api(engine.target, tmp_path / "run", scenario, chaos="kill-prefill", yes=True, no_floor=True)
    leaks = [row for row in run.rows if "foreign_canary" in row["findings"]]
    assert leaks and all(row["faults"] and row["episode"] for row in leaks)
    assert {"injected", "undone", "recovered"} <= {entry["event"] for entry in journal_of(run.folder)}
    assert run.summary["not_undone"] == []


def test_a_wedged_target_is_restarted_through_its_nodes_where_the_plan_may_kill_them(tmp_path):
    events = [{"send": name, "request": {"prompt_tokens": 8192 - 30}} for name in "abcd"]
    plan = write_yaml(tmp_path / "plan.yaml", faults=[{"kind": "kill", "role": "prefill"}])
    scenario = write_yaml(tmp_path / "wedge.yaml", answers="echo", episode={"events": events})
    with lab(tmp_path, *SMALL, "--pool-tokens=8192", "--defect=pool-edge-wedge") as engine:
        engine.target.write_text(engine.target.read_text().replace("recover_within", "#") + "\nrecover_within: 10s\n")
        before = engine.pids()
        run = run_api(engine.target, tmp_path / "run", scenario, chaos=plan, yes=True, no_floor=True, deadline="3s")
        after = engine.pids()
    assert {("hang", "fail"), ("no_recovery", "fail")} <= run.findings
    assert {name for name in before if before[name] != after[name]} == {"prefill-0", "prefill-1"}
    assert run.manifest["stopped"] is None


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("race", sorted(RACES))
def test_each_race_is_found_shrunk_and_reproduced(tmp_path, race):
    with lab(tmp_path, f"--defect={race}", "--seed=1") as engine:
        run = hunt(engine.target, tmp_path / "hunt", duration="10m")
        found = next(each for each in findings(run) if each["is_shrunk"])
        assert len(found["episode"]["events"]) <= 10
        assert script(run.folder / found["files"][1], engine.url).returncode == 1
    with lab(tmp_path, "--seed=1") as engine:
        assert script(run.folder / found["files"][1], engine.url).returncode == 0
