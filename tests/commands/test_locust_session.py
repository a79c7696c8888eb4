"""The parts of `firedamp locust` that need no Locust."""

import socket

import pytest
from support.mock import Mock

import firedamp
from firedamp.drive.on_demand_source import PhaseCycle
from firedamp.drive.timeline import Timeline
from firedamp.spec.scenario import Phase, Scenario


class SetTimeline(Timeline):
    clock_s = 0.0


def rounds_of(*phases):
    timeline = SetTimeline(Scenario(phases=list(phases)))
    return PhaseCycle(list(phases), timeline), timeline


def deal(rounds):
    rounds.move_on()
    on_demand = rounds.deal()
    return on_demand.phase, on_demand.request


def test_later_rounds_skip_the_warm_up_and_repeat_no_request():
    rounds, timeline = rounds_of(
        Phase("warm", requests=1, concurrency=1, warm_up=True),
        Phase("short", requests=2, concurrency=1),
        Phase("long", requests=1, concurrency=1),
    )
    assert [deal(rounds) for _ in range(4)] == [(0, 0), (1, 0), (1, 1), (2, 0)]
    assert not timeline.over
    assert [deal(rounds) for _ in range(4)] == [(1, 2), (1, 3), (2, 1), (1, 4)]
    assert timeline.over


def test_time_counts_from_the_first_request_and_no_phase_is_left_unsent():
    rounds, timeline = rounds_of(*(Phase(name, duration_s=10, concurrency=1) for name in ("short", "long")))
    timeline.clock_s = 100.0
    assert [deal(rounds), deal(rounds)] == [(0, 0), (0, 1)]
    for timeline.clock_s in 110.0, 200.0, 300.0:
        rounds.move_on()
    assert not timeline.over
    assert rounds.deal().phase == 1
    rounds.move_on()
    assert timeline.over


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"rate": 5}, "takes no rate or trace"),
        ({"scenario": "replay"}, "takes no rate or trace"),
        ({"scenario": "access-changes"}, "changes access"),
        ({"users": 0}, "--users must be above zero"),
        ({"run_time": "soon"}, "--run-time"),
        ({"spawn_rate": "fast"}, "--spawn-rate"),
        ({"web_host": ""}, "give a host"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, flags, words):
    with pytest.raises(firedamp.InputError, match=words):
        firedamp.locust(ray="off", out=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


def test_a_taken_port_is_refused_before_anything_is_sent(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, Mock() as mock:
        with pytest.raises(firedamp.InputError, match="in use"):
            firedamp.locust(target=mock.url, ray="off", out=tmp_path / "out", web_port=taken.getsockname()[1])
        assert not mock.requests


def test_consent_is_told_that_a_web_session_has_no_end_and_no_login(tmp_path):
    shown = []
    with Mock() as mock, pytest.raises(firedamp.InputError, match="needs consent"):
        flags = {"chaos": "cancel-and-retry", "web_port": 0, "confirm": shown.extend}
        firedamp.locust(target=mock.url, ray="off", out=tmp_path / "out", **flags)
    assert "until you end it" in shown[-2]
    assert "no login" in shown[-1]
