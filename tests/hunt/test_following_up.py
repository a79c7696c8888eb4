"""How a hunt keeps its findings: one for each cause, none lost to a stop or a wedge."""

import asyncio

import pytest
from support.hunts import Gambler

from firedamp.commands.hunt.following_up import FollowUp
from firedamp.commands.hunt.state import HuntState
from firedamp.runner.episodes.player import Play
from firedamp.spec.episode import Episode, Event, Request
from firedamp.spec.scenario import load_scenario

LEAK = "foreign_canary"


def episode(**features):
    plain = {"prompt_tokens": 416}
    return Episode(
        events=[Event(send="a", request=Request(**plain | features)), Event(send="b", request=Request(**plain))]
    )


def either_cause(episode):
    return any(request.choices > 1 or request.logprobs for request in episode.requests.values())


class Hunting:
    def __init__(self, folder):
        self.player = Gambler(either_cause, 1, LEAK, folder)
        self.state = HuntState(self.player.load)
        self.follow_up = FollowUp(self.player, self.state)

    async def meets(self, episode):
        if suspect := await self.follow_up.triage(await self.player.play(episode), 0):
            await self.follow_up.of(suspect, [])

    @property
    def findings(self):
        return [(list(found.needs), found.sightings) for found in self.state.hunt.findings]


def test_episodes_with_one_cause_are_one_finding_and_another_cause_is_another(tmp_path):
    hunting = Hunting(tmp_path)
    for features in {"choices": 2, "tools": True}, {"choices": 4, "stop": "hit"}, {"logprobs": 5}:
        asyncio.run(hunting.meets(episode(**features)))
    assert hunting.findings == [(["choices"], 2), (["logprobs"], 1)]
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        f"finding-{n}.{e}" for n in "12" for e in ("md", "py", "yaml")
    ]
    assert load_scenario(str(tmp_path / "finding-2.yaml")).episode == hunting.state.hunt.findings[1].episode


def test_a_hunt_that_was_stopped_while_it_shrank_finishes_that_first(tmp_path):
    def show(step):
        if step.startswith("shrinking"):
            raise KeyboardInterrupt

    hunting = Hunting(tmp_path)
    hunting.player.load.show = show
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(hunting.meets(episode(choices=2, tools=True)))
    assert "tools" in hunting.findings[0][0]
    hunting.player.load.show = lambda step: None
    asyncio.run(FollowUp(hunting.player, hunting.state).of_unfinished())
    assert hunting.findings == [(["choices"], 1)]


def test_the_episode_that_brought_the_target_down_is_kept(tmp_path):
    hunting = Hunting(tmp_path)
    records = asyncio.run(hunting.player.play(fatal := episode(tools=True))).records
    asyncio.run(hunting.player.on_wedge(Play(fatal, records, {"error": ["a"]})))
    assert load_scenario(str(tmp_path / "finding-1.yaml")).episode.events == fatal.events


def test_a_garbled_answer_that_kept_coming_back_and_then_hid_is_not_dismissed(tmp_path):
    hunting = Hunting(tmp_path)
    hunting.player._symptom, hunting.player.usual_share = "garbled_answer", lambda symptom: 0.0002
    hunting.player._rate_of = lambda played: played != played.one_at_a_time() and hunting.player.clock_s < 30
    crowd = Episode(events=[Event(send=f"q{at}") for at in range(8)])
    asyncio.run(hunting.meets(crowd))
    assert (hunting.findings, hunting.state.hunt.dismissed, hunting.state.hunt.unsettled) == ([], 0, 1)
