"""Episodes as data: how they are read, drawn, simplified, made of recorded rows, and put in words."""

import itertools
import json
from collections import Counter

import pytest
from msgspec.structs import replace
from support import tiny
from support.runs import write_yaml

from firedamp.commands.hunt import situations, volleys
from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.drawing import Draft
from firedamp.commands.hunt.needs import needs
from firedamp.commands.hunt.recorded import episode_of
from firedamp.commands.hunt.simplifying import Simpler, without
from firedamp.commands.hunt.varying import Sighting, varied
from firedamp.drive.bodies import Bodies
from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Api, ToolUse
from firedamp.record.rows import Part
from firedamp.runner.episodes.player import Play
from firedamp.spec.episode import Episode, Event, Request
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Fault, Plan
from firedamp.spec.scenario import load_scenario
from firedamp.traffic.episodes import EpisodeRecipes
from firedamp.traffic.recipes import Recipes
from firedamp.wire import engine

GEOMETRY = Geometry(0.01, 1e-5, 0.004, page_tokens=64)
RUN = tiny.manifest(
    tasks={400: "copy"},
    other_apis={"messages": Api()},
    tool_use={"chat": ToolUse(True, 1)},
    adapters={"lora": {"model": "lora"}},
    plan=Plan(faults=[Fault("kill", role="prefill")]),
)
SHARING = Request(prefix="p", prompt_tokens=8032)
RACE = Episode(
    prefixes={"p": 64},
    events=[
        Event(send="a", request=SHARING),
        Event(cancel="a", wait_s=0.015),
        Event(send="b", after="a", wait_s=0.005, request=SHARING),
        Event(send="c", after="a", stage="ended", wait_s=0.06, retry_of="a"),
    ],
)


def drawn(count, seed=1):
    return [Draft(RUN, GEOMETRY, Dice(seed, "episode", number)).whole() for number in range(count)]


def bodies_of(episode, serials):
    recipes = EpisodeRecipes(Recipes(RUN), GEOMETRY, serials.__next__).of(episode)
    return {name: b"".join(map(bytes, Bodies(RUN).build(recipe).chunks)) for name, recipe in recipes.items()}


class TestReading:
    def test_a_file_as_people_type_it(self, tmp_path):
        (path := tmp_path / "race.yaml").write_text(
            "episode:\n  prefixes: {p: 1k}\n  events:\n    - {send: a, request: {prefix: p, Prompt-Tokens: 2k}}\n"
            "    - {cancel: a, stage: Answering, wait: 15 ms}\n"
        )
        scenario = load_scenario(str(path))
        assert scenario.episode.events[1] == Event(cancel="a", stage="answering", wait_s=0.015)
        assert (scenario.episode.requests["a"].prompt_tokens, scenario.phases[0].name) == (2048, "baseline")

    @pytest.mark.parametrize(
        ("events", "words"),
        [
            ([{"cancel": "a"}], "'a' is not sent by an earlier event"),
            ([{"send": "a", "after": "b"}, {"send": "b"}], "'b' is not sent by an earlier event"),
            ([{"send": "a"}, {"send": "a"}], "more than one request is named 'a'"),
            ([{"send": "a", "cancel": "a"}], "exactly one of 'send' and 'cancel'"),
            ([{"send": "a", "stage": "ended"}], "'stage' needs 'after'"),
            ([{"send": "a", "request": {"prefix": "p"}}], "'p' is not among 'prefixes'"),
            ([{"send": "a", "request": {"tenant": "tenant-9"}}], "nobody is named 'tenant-9'"),
            ([{"send": "a"}, {"send": "b", "retry_of": "a", "request": {"choices": 2}}], "takes no 'request'"),
            ([{"send": "a", "in_upload": True}], "'in_upload' belongs to a cancel"),
        ],
    )
    def test_a_mistake_is_named(self, tmp_path, events, words):
        with pytest.raises(InputError, match=words):
            load_scenario(str(write_yaml(tmp_path / "bad.yaml", episode={"events": events})))


class TestPlays:
    def test_a_prefix_is_shared_a_retry_has_the_same_bytes_and_each_play_is_new(self):
        serials = itertools.count()
        one, other = bodies_of(RACE, serials), bodies_of(RACE, serials)
        opening = one["a"].index(b"Note ") + 40
        assert one["a"] == one["c"] != one["b"]
        assert one["a"][:opening] == one["b"][:opening] != other["a"][:opening]

    def test_the_first_control_keeps_what_is_shared_and_the_second_nothing(self):
        control = RACE.one_at_a_time()
        assert [(event.send, event.after, event.stage) for event in control.events] == [
            ("a", None, "sent"),
            ("b", "a", "ended"),
            ("c", "b", "ended"),
        ]
        assert len(set(bodies_of(control, itertools.count()).values())) == 2
        unshared = bodies_of(RACE.unshared(), itertools.count())
        assert len({body[: body.index(b"Note ") + 40] for body in unshared.values()}) == 3

    @pytest.mark.parametrize(
        ("api", "fields"),
        [
            (None, {"n": 3, "logprobs": True, "top_logprobs": 5, "stop": ["found a", "a new"]}),
            ("messages", {"stop_sequences": ["found a", "a new"]}),
        ],
    )
    def test_each_api_is_asked_for_what_it_has(self, api, fields):
        request = Request(api=api, choices=3, logprobs=5, stop="hit")
        body = json.loads(bodies_of(Episode(events=[Event(send="a", request=request)]), itertools.count())["a"])
        assert {name: body[name] for name in body.keys() & {"n", "logprobs", "top_logprobs", *fields}} == fields


class TestDrawing:
    def test_a_seed_gives_the_same_episodes(self):
        assert drawn(5) == drawn(5) != drawn(5, seed=2)

    def test_every_feature_is_in_some_episodes_and_none_in_all(self):
        episodes = drawn(400)
        counts = Counter(feature for episode in episodes for feature in needs(episode, GEOMETRY))
        wanted = "prefix|long answer|choices|logprobs|stop|slow reader|tools|unstreamed|API|model"
        wanted += "|cancel in upload|cancel in prefill|cancel in decode|retry|kill prefill"
        assert [name for name in wanted.split("|") if not 4 <= counts[name] <= 360] == []
        lengths = [request.prompt_tokens for episode in episodes for request in episode.requests.values()]
        assert {-1, 0, 1} <= {tokens - 4096 for tokens in lengths}
        assert sum(tokens % 64 == 0 for tokens in lengths) > 3 * len(lengths) / 64
        assert any(abs(tokens - RUN.target.pool_tokens) < 10 for tokens in lengths)
        assert any(sum(r.prompt_tokens > 30_000 for r in episode.requests.values()) > 1 for episode in episodes)
        assert max(len(episode.sends) for episode in episodes) > 20
        assert all(any(event.bystander for event in episode.events) for episode in episodes)

    def test_a_slow_target_gets_fewer_requests(self):
        slow = Geometry(0.4, 0.003, 0.08)
        assert max(len(Draft(RUN, slow, Dice(number)).whole().sends) for number in range(100)) <= 14

    def test_lengths_are_as_drawn_and_only_the_pools_edge_goes_near_the_limit(self):
        for episode in drawn(60):
            recipes = EpisodeRecipes(Recipes(RUN), GEOMETRY, itertools.count().__next__).of(episode)
            for name, request in episode.requests.items():
                assert recipes[name].prompt_tokens == pytest.approx(request.prompt_tokens, abs=2)
            limit = RUN.target.pool_tokens
            assert sum(not e.retry_of and e.request.prompt_tokens > limit - 128 for e in episode.events) <= 1


class TestSimplifying:
    def test_what_waited_for_a_removed_request_keeps_its_time(self):
        assert without(RACE, ["a"], GEOMETRY).events == [
            Event(send="b", request=SHARING),
            Event(send="c", wait_s=0.07, request=SHARING),
        ]

    def test_every_step_gives_an_episode_that_can_be_played(self):
        simpler = Simpler(RUN, GEOMETRY)
        for episode in drawn(6):
            kinds = simpler.options, simpler.lengths, simpler.orders
            for step in [*simpler.removals(episode, []), *(step for kind in kinds for step in kind(episode))]:
                assert 0 < step(episode).size <= episode.size  # which has passed its own checks

    def test_every_variation_can_be_played_and_keeps_the_victim_and_its_prefix(self):
        for at, episode in enumerate(drawn(40)):
            victim, request = list(episode.requests.items())[at % len(episode.sends)]
            sharers = {name for name, each in episode.requests.items() if each.prefix and each.prefix == request.prefix}
            sighting = Sighting(episode, {name: tiny.record(sent_s=len(name)) for name in episode.sends}, [victim])
            assert {victim, *sharers} < varied(sighting, RUN, GEOMETRY, Dice(at)).sends.keys()

    def test_a_variation_makes_the_same_stages_coincide_as_a_queue_had(self):
        """The victim's end met the other's first token only because that one had queued for two seconds."""
        episode = Episode(events=[Event(send="other"), Event(send="victim", after="other", wait_s=1.7)])
        other = tiny.record(sent_s=0.0, first_token_s=2.0, total_s=2.3)
        victim = tiny.record(sent_s=1.7, first_token_s=0.014, total_s=0.302, server_output_tokens=72)
        sighting = Sighting(episode, {"other": other, "victim": victim}, ["victim", "other"])
        sends = [varied(sighting, RUN, GEOMETRY, Dice(at)).sends for at in range(20)]
        assert sum(abs(each["other"].wait_s - each["victim"].wait_s - 0.286) < 0.005 for each in sends) >= 10

    def test_a_shorter_prompt_keeps_its_place_in_its_page_and_a_cancel_its_place_in_the_prefill(self):
        long = Episode(events=[Event(send="a", request=Request(prompt_tokens=64_001)), Event(cancel="a", wait_s=0.325)])
        tried = {
            step(long).events[0].request.prompt_tokens: step(long) for step in Simpler(RUN, GEOMETRY).lengths(long)
        }
        assert {416, 449, 8001, 32_001} <= tried.keys()
        assert tried[32_001].events[1].wait_s == pytest.approx(0.165, abs=0.002)


def test_needs_are_put_in_words():
    assert list(needs(RACE, GEOMETRY).values()) == [
        "a prompt of 8,032 tokens",
        "a shared prefix of one page",
        "a cancel 15 ms into a prefill",
        "a retry 60 ms later",
        "2 requests that overlap",
    ]
    assert needs(Episode(events=[Event(send="a", request=Request(prompt_tokens=416))]), GEOMETRY) == {}


def test_recorded_requests_keep_their_times_cancels_and_shared_text():
    shared = {"parts": [Part("shared", 7, "ann", blocks=4)], "prompt_tokens": 2000}
    first = tiny.record(sent_s=10.0, total_s=0.05, first_token_s=None, ending="cancelled", **shared)
    second = tiny.record(sent_s=10.02, total_s=1.0, **shared)
    third = tiny.record(sent_s=10.08, total_s=1.0, tenant="bob")
    episode = episode_of([third, first, second], RUN, GEOMETRY)
    a, b, c = (each.request_id for each in (first, second, third))
    assert [(e.send, e.cancel, e.after, e.stage, e.wait_s) for e in episode.events] == [
        (a, None, None, "sent", 0),
        (None, a, None, "sent", 0.05),
        (b, None, a, "sent", 0.02),
        (c, None, a, "ended", 0.03),
    ]
    assert ([request.prefix for request in episode.requests.values()], episode.prefixes) == (
        ["p1", "p1", None],
        {"p1": 536},
    )


class TestSituations:
    def reached(self, **second):
        shared = {"parts": [Part("shared", 7, "ann", blocks=4)], "prompt_tokens": 2000, "first_token_s": 0.03}
        records = {"a": tiny.record(sent_s=0.0, **shared), "b": replace(tiny.record(sent_s=5.0, **shared), **second)}
        return situations.of_replies(Play(RACE, records, {}), GEOMETRY)

    @pytest.mark.parametrize(
        ("second", "situation"),
        [
            ({"server_cached_tokens": 512}, "a partial cache hit"),
            ({"server_cached_tokens": 0}, "an evicted prefix"),
            ({"sent_s": 0.01}, "a prefix in two prefills at once"),
            ({"first_token_s": 1.0}, "an outlying latency"),
            ({"refusal": "overload"}, "a refusal for load"),
        ],
    )
    def test_a_reply_shows_it(self, second, situation):
        assert (self.reached(), self.reached(**second)) == (set(), {situation})

    def test_metrics_show_it(self):
        page = b'vllm:num_preemptions_total{a="1"} 2\nvllm:num_preemptions_total{a="2"} 1\nvllm:other 9\n'
        assert (strain := engine.strain_in(engine.samples_in(page))) == {"preemption": 3}
        assert situations.of_metrics(strain, [0.2, 0.95]) == {"a preemption", "a full pool"}


def test_volleys_bring_unlike_short_requests_within_a_few_steps_of_each_other():
    def meets(episode):
        pairs = itertools.pairwise(event for event in episode.events if not event.bystander)
        return any(
            b.wait_s - a.wait_s < 0.05
            and (a.request.tools, b.request.api, b.request.stream) == (True, "messages", False)
            for a, b in pairs
        )

    episodes = [volleys.volley(RUN, GEOMETRY, Dice(number)) for number in range(100)]
    assert sum(map(meets, episodes)) >= 5
    assert max(request.prompt_tokens for episode in episodes for request in episode.requests.values()) < 1500
    assert all(any(event.bystander for event in episode.events) for episode in episodes)
    assert len(bodies_of(episodes[0], itertools.count())) == 11
    assert [sum(volleys.is_due(n, replace(GEOMETRY, at_once=each)) for n in range(40)) for each in (1, 3)] == [0, 10]
