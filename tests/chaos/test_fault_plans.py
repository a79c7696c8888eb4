import itertools
from collections import Counter

import pytest
from msgspec.structs import replace
from support import tiny

from firedamp.chaos.faults import force_rejections
from firedamp.chaos.schedule import Due, fault_groups
from firedamp.chaos.stop_conditions import StopConditions
from firedamp.drive.collector import Progress
from firedamp.record import journal
from firedamp.spec.errors import InputError
from firedamp.spec.plan import BlastRadius, Fault, Plan, StopWhen, load_plan
from firedamp.spec.scenario import Phase
from firedamp.spec.target import Node, Process

NODES = [
    Node(f"{role}-{at}", role, process=Process("pid", ["start"])) for role in ("prefill", "decode") for at in (0, 1, 2)
]
TIMED = tiny.scenario(phases=[Phase("warm", 20, rate=1), Phase("steady", 80, rate=1)])
COUNTED = tiny.scenario(phases=[Phase("a", requests=5, concurrency=1), Phase("b", requests=15, concurrency=1)])


def manifest(*faults, scenario=TIMED, seed=1, nodes=NODES, **plan):
    target = replace(tiny.manifest().target, nodes=nodes)
    return tiny.manifest(scenario=scenario, target=target, seed=seed, plan=Plan(faults=list(faults), **plan))


def kill(role="prefill", **fields):
    return Fault("kill", role=role, **fields)


def test_faults_are_scheduled_by_time_share_or_phase():
    planned = fault_groups(
        manifest(kill(at="50s"), kill(at="10%"), kill(phase="steady", at="50%"), kill(phase="steady"))
    )
    assert [group.due.share for group in planned] == pytest.approx([0.1, 0.2, 0.5, 0.6])
    assert [group.due for group in fault_groups(manifest(kill(phase="b", at="3s"), scenario=COUNTED))] == [
        Due(0.25, 1, 3.0)
    ]


def test_random_intervals_follow_the_seed():
    def shares(seed):
        return [group.due.share for group in fault_groups(manifest(kill(every="2s", phase="steady"), seed=seed))]

    gaps = [b - a for a, b in itertools.pairwise(shares(1))]
    assert shares(1) == shares(1) != shares(2)
    assert 0.2 < min(shares(1)) < max(shares(1)) < 1
    assert 0.01 <= min(gaps) < 0.015 < 0.025 < max(gaps) <= 0.03
    assert len({group.members[0].nodes[0].name for group in fault_groups(manifest(kill(every="2s")))}) == 3


def test_an_overlap_joins_the_fault_before_it_on_other_nodes():
    first, second = fault_groups(
        manifest(kill(), Fault("pause", role="prefill", overlap=True), Fault("saturate-kv", at="50%"))
    )
    assert [scheduled.name for scheduled in first.members + second.members] == [
        "kill-prefill-1",
        "pause-prefill-2",
        "saturate-kv-3",
    ]
    assert first.members[0].nodes != first.members[1].nodes


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (manifest(kill(count=3)), "leave 0 prefill node"),
        (manifest(kill(count=2), kill(overlap=True)), "leave 0 prefill node"),
        (manifest(kill(), kill("decode", overlap=True), blast_radius=BlastRadius(max_nodes=1)), "allows 1"),
        (manifest(kill("router")), "gives a way for 0"),
        (manifest(kill(), nodes=[Node("a", "prefill"), Node("b", "prefill")]), "gives a way for 0"),
        (manifest(kill(phase="stedy")), "did you mean 'steady'"),
        (manifest(kill(at="5m")), "after the end"),
        (manifest(kill(every="5s"), scenario=COUNTED), "give --duration"),
    ],
)
def test_a_plan_that_cannot_be_carried_out_is_refused(run, message):
    with pytest.raises(InputError, match=message):
        fault_groups(run)


def test_a_plan_may_widen_its_blast_radius():
    assert len(fault_groups(manifest(kill(count=3), blast_radius=BlastRadius(0)))[0].members[0].nodes) == 3


def test_rejections_are_those_that_the_target_allows():
    fault, run = Fault("force-rejections"), tiny.manifest()
    assert force_rejections.kinds(fault, run) == ["pool", "context", "queue"]
    assert (
        60_400
        < force_rejections.lengths("pool", run)[0]
        < 100_000
        < 100_600
        < force_rejections.lengths("context", run)[0]
    )
    with pytest.raises(InputError, match="--api-key-env"):
        force_rejections.kinds(replace(fault, rejections=["credentials"]), run)
    with pytest.raises(InputError, match="--context-tokens"):
        force_rejections.kinds(fault, replace(run, target=replace(run.target, context_tokens=None)))


@pytest.mark.parametrize("scenario", [TIMED, COUNTED])
def test_game_day_starts_calm_and_has_each_fault_alone_and_overlapping(scenario):
    planned = fault_groups(manifest(*load_plan("game-day").faults, scenario=scenario))
    alone = [group.members[0].fault.kind for group in planned if len(group.members) == 1]
    assert alone == ["kill", "saturate-kv", "force-rejections", "cancel-and-retry"]
    assert (planned[0].due.share >= 0.1, len(planned[-1].members) > 1, planned[-1].due.share <= 0.75) == (True,) * 3


def test_the_useful_share_is_of_the_latest_requests():
    conditions = StopConditions(StopWhen(useful_share_under=0.5, over_requests=10))
    counts = [(5, 0), (100, 90), (110, 96), (120, 100)]
    reasons = [conditions.reason(Progress(Counter(), [], [], None, False, each, 0, 0)) for each in counts]
    assert reasons == [None, None, None, "only 4 of the last 10 requests were useful, and the plan stops under 50%"]


def test_the_journal_outlives_a_line_that_a_crash_cut_short(tmp_path):
    path = tmp_path / "faults.jsonl"
    path.touch()
    journal.append(path, "a", "planned")
    path.write_bytes(path.read_bytes() + b'{"fault":"a","ev')
    assert len(journal.read(path)) == 1
    journal.append(path, "a", "ended")
    assert [entry.event for entry in journal.read(path)] == ["planned", "ended"]
