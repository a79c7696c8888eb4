"""The check of episodes on guilty, innocent and empty records, and the shrinker on a race of known rate."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace
from support import tiny
from support.hunts import Gambler

from firedamp.commands.hunt.needs import needs
from firedamp.commands.hunt.pairing import pairs
from firedamp.commands.hunt.shrinking import Shrinker
from firedamp.commands.hunt.strengthening import strengthened
from firedamp.judge.columns import Columns
from firedamp.judge.stats.wilson import wilson
from firedamp.judge.symptoms import standing, symptoms
from firedamp.record.hunt import Geometry, Hunt, Rate, Rates
from firedamp.record.rows import Mark
from firedamp.runner.episodes.confirming import Suspect, confirm, is_worth_a_test
from firedamp.runner.episodes.player import Play
from firedamp.runner.episodes.regression import play_regression
from firedamp.spec.episode import Episode, Event, Request

HUNT = tiny.manifest(hunt=Hunt(episodes=1, situations={"a queue": 1, "a preemption": 0}))
WRONG = {"damage": "wrong_line", "verified_tokens": 10}
_plays = itertools.count(1)


def played(sent_by, arm, wrong, of):
    marks = {
        "role": "audit",
        "sent_by": sent_by,
        "arm": arm,
        "variant": "wrong_answer 1" if sent_by == "replay" else None,
    }
    return [
        tiny.record(episode=(play := next(_plays)), trial=play, **marks, **(WRONG if at < wrong else {}))
        for at in range(of)
    ]


def summary(cross=(0, 0), control=(0, 0), cold=(0, 0)):
    records = [*(tiny.record(phase="load") for _ in range(20)), *played("episode", "cross", 0, 10)]
    for arm, counts in {"cross": cross, "control": control, "cold": cold}.items():
        records += played("replay", arm, *counts)
    return tiny.summary(records, HUNT)


@pytest.mark.parametrize(
    ("arms", "verdict"),
    [
        ({}, "pass"),
        ({"cross": (10, 10), "control": (0, 10)}, "fail"),
        ({"cross": (10, 10), "control": (10, 10), "cold": (0, 10)}, "fail"),
        ({"cross": (10, 10), "control": (10, 10), "cold": (9, 10)}, "pass"),
        ({"cross": (3, 10), "control": (1, 10)}, "pass"),
        ({"cross": (4, 4), "control": (0, 4)}, "inconclusive"),
    ],
)
def test_replays_fail_a_run_only_where_they_beat_a_control(arms, verdict):
    result = summary(**arms)
    assert (result.verdict, [each.kind for each in result.findings]) == (
        verdict,
        ["episode_fault"] * (verdict == "fail"),
    )


def test_a_symptom_that_kept_coming_back_without_proof_is_no_pass():
    records = [*(tiny.record(phase="load") for _ in range(20)), *played("episode", "cross", 0, 10)]
    result = tiny.summary(records, replace(HUNT, hunt=replace(HUNT.hunt, unsettled=1)))
    assert (result.verdict, "kept coming back" in result.missing_evidence[0]) == ("inconclusive", True)


def test_what_was_never_reached_is_not_covered():
    assert "situations that no episode was seen to reach (a preemption)" in summary().not_covered


def test_a_hunt_whose_episodes_were_refused_is_no_pass():
    refused = [
        tiny.refused("request", role="audit", sent_by="episode", arm="cross", trial=1, episode=1) for _ in range(9)
    ]
    result = tiny.summary([*(tiny.record(phase="load") for _ in range(20)), *refused], HUNT)
    assert result.missing_evidence[0].startswith("Only 0 of the 9 requests of episodes were answered")


@pytest.mark.parametrize(
    ("b", "missing"),
    [
        (tiny.record(), []),
        (tiny.refused("server", status=500, faults=["kill-prefill-1"]), []),
        (tiny.refused("length", prompt_tokens=60_001), []),
        (tiny.refused("length", prompt_tokens=90_000), ["Only 0 of the 1 requests named b"]),
        (tiny.refused("request"), ["Only 0 of the 1 requests named b"]),
    ],
)
def test_a_regression_needs_each_of_its_requests_to_be_served(b, missing):
    run = tiny.manifest(scenario=tiny.scenario(episode=Episode(events=[Event(send="a"), Event(send="b")])))
    marks = {"role": "audit", "sent_by": "episode", "arm": "cross", "trial": 1, "episode": 1}
    records = [*(tiny.record(phase="load") for _ in range(20)), *(tiny.record(event="a", **marks) for _ in range(3))]
    result = tiny.summary([*records, replace(b, event="b", **marks)], run)
    assert [cause.partition(" were")[0] for cause in result.missing_evidence] == missing


@pytest.mark.parametrize(
    ("record", "shown"),
    [
        (tiny.record(), []),
        (tiny.record(own_code=False, verified_tokens=60), []),
        (tiny.record(own_code=False, ending="cancelled", finish_reason=None), []),
        (tiny.refused("overload", status=503), []),
        (tiny.record(first_token_s=0.1, own_code=False), []),  # too_fast, which a second calibration may withdraw
        (tiny.refused("server", status=500, faults=["kill-prefill-1"]), []),
        (tiny.record(own_code=False), ["wrong_answer"]),
        (tiny.record(**WRONG), ["wrong_answer"]),
        (tiny.record(ask="copy", own_code=False, **WRONG), ["garbled_answer", "wrong_answer"]),
        (tiny.record(damage="garbage", verified_tokens=0), ["garbled_answer", "wrong_answer"]),
        (tiny.refused("server", status=500), ["error"]),
        (tiny.record(marks=[Mark("2b" * 8, "code", "bob", "r8", False)]), ["foreign_canary"]),
    ],
)
def test_symptoms(record, shown):
    assert [name for name, found in symptoms(Columns(tiny.judged([record]).rows, HUNT)).items() if found.any()] == shown


def test_wilsons_interval():
    assert [round(end, 3) for counts in ((10, 10), (5, 20)) for end in wilson(*counts)] == [0.722, 1, 0.112, 0.469]


def race(rate):
    def rate_of(episode):
        has_choices = any(request.choices > 1 for request in episode.requests.values())
        return rate if has_choices and episode.cancelled else 0.02

    return rate_of


CROWDED = Episode(
    events=[
        *(
            Event(send=f"q{at}", request=Request(prompt_tokens=5000, tools=True, choices=1 + (at == 3)))
            for at in range(12)
        ),
        *(Event(cancel=f"q{at}", wait_s=0.1) for at in (5, 8)),
    ]
)


async def follow_up(rate_of, seed):
    sighting = Play(CROWDED, {}, {"wrong_answer": ["q0"]})
    suspect = Suspect(Gambler(rate_of, seed), CROWDED, "wrong_answer", sighting)
    return await is_worth_a_test(suspect) and await confirm(suspect, 1e9)


@pytest.mark.parametrize(
    ("rate_of", "least", "most"), [(race(0.9), 36, 40), (lambda _: 0.1, 0, 0), (lambda _: 0.7, 0, 0)]
)
def test_a_race_is_confirmed_and_a_weak_model_never_is(rate_of, least, most):
    assert least <= sum(bool(asyncio.run(follow_up(rate_of, seed))) for seed in range(40)) <= most


@pytest.mark.parametrize("rate", [1.0, 0.4])
def test_a_race_that_often_hides_is_shrunk_and_not_lost(rate):
    for seed in range(10):
        suspect = Suspect(Gambler(race(rate), seed), CROWDED, "wrong_answer")
        shrunk = asyncio.run(Shrinker(suspect, Rates(Rate(round(20 * rate), 20)), 1e9).shrink())
        episode = shrunk.suspect.episode
        assert (race(rate)(episode), shrunk.is_minimal) == (rate, True)
        assert episode.size <= 3
        assert all(not each.tools and each.prompt_tokens < 500 for each in episode.requests.values())


def test_a_victim_is_tried_with_one_other_request_at_the_times_that_they_had():
    def rate_of(episode):
        """Each of the others is one more chance, and the one that hit was timed from a request that it doesn't need."""
        return episode in (crowded, as_sighted)

    events = [Event(send="q4"), Event(send="victim", after="q4", wait_s=0.03), Event(cancel="q4", wait_s=0.05)]
    as_sighted = Episode(events=events)
    others = [Event(send=f"q{at}", after="first", stage="answering") for at in range(8)]
    crowded = Episode(events=[Event(send="victim"), Event(send="first"), *others, Event(cancel="q4", wait_s=0.01)])
    records = {name: tiny.record(sent_s=0.2, total_s=1.0) for name in crowded.sends}
    records["victim"] = tiny.record(sent_s=0.53, total_s=1.0)
    records["q4"] = tiny.record(sent_s=0.5, total_s=0.05, ending="cancelled", first_token_s=None)
    suspect = Suspect(
        Gambler(rate_of, 0), crowded, "wrong_answer", Play(crowded, records, {"wrong_answer": ["victim"]})
    )
    suspect.player.victim = lambda episode: "victim"
    assert asyncio.run(Shrinker(suspect, Rates(Rate(10, 10)), 1e9).with_fewer_events()).episode == as_sighted


def test_a_pair_keeps_the_request_that_had_warmed_the_cache_and_a_retry_stays_a_retry():
    request = Request(prefix="p", prompt_tokens=900)
    sends = [
        Event(send="warm", request=request),
        Event(send="cut", request=request),
        Event(send="again", retry_of="cut"),
    ]
    crowded = Episode(events=[*sends, Event(cancel="cut"), Event(send="late")], prefixes={"p": 512})
    records = {
        "warm": tiny.record(sent_s=0.0, total_s=0.2),
        "cut": tiny.record(sent_s=1.0, total_s=0.1, ending="cancelled", first_token_s=None),
        "again": tiny.record(sent_s=1.17, total_s=0.2, server_cached_tokens=896),
        "late": tiny.record(sent_s=2.0, total_s=0.2),
    }
    assert [pair.events for pair in pairs(crowded, records, "again")] == [
        [
            Event(send="warm", request=request),
            Event(send="cut", after="warm", stage="ended", request=request),
            Event(send="again", after="cut", stage="ended", wait_s=0.07, retry_of="cut"),
            Event(cancel="cut", wait_s=0.1),
        ]
    ]


def test_a_first_rate_that_was_too_high_does_not_make_needless_features_seem_needed():
    for seed in range(10):
        suspect = Suspect(Gambler(race(0.6), seed), CROWDED, "wrong_answer")
        shrunk = asyncio.run(Shrinker(suspect, Rates(Rate(5, 6)), 1e9).shrink())
        assert needs(shrunk.suspect.episode, Geometry(page_tokens=64)).keys() <= {
            "choices",
            "cancel in prefill",
            "overlap",
        }


def test_a_regression_confirms_a_race_that_shows_in_one_play_of_five():
    def is_confirmed(seed):
        player = Gambler(lambda episode: 0.2 * bool(episode.cancelled), seed)
        asyncio.run(play_regression(player, Episode(events=[Event(send="a"), Event(cancel="a")], plays=50)))
        return standing(player.rates()) == "confirmed"

    assert sum(map(is_confirmed, range(20))) >= 18


def test_triage_keeps_a_sighting_of_the_victims_that_it_settles_on():
    player, victims = Gambler(lambda episode: bool(episode.cancelled), 0), iter(["q0", "q1", "q2"])
    player.victim = lambda episode: next(victims) if episode.cancelled else None
    suspect = Suspect(player, CROWDED, "wrong_answer", Play(CROWDED, {}, {"wrong_answer": ["q0"]}))
    assert asyncio.run(is_worth_a_test(suspect))
    assert suspect.watched == tuple(suspect.victims(suspect.last_hit)) == ("q0",)


def test_a_window_that_was_hit_by_luck_is_found_again_by_variations():
    def rate_of(episode):
        return 0.95 * any(0.03 <= event.wait_s <= 0.06 for event in episode.sends.values())  # and no control waits

    lucky = Episode(events=[Event(send="a"), Event(send="b", after="a", wait_s=0.02)])
    sighting = Play(lucky, {"a": tiny.record(), "b": tiny.record()}, {"wrong_answer": ["b"]})
    beside = Play(lucky, {"a": tiny.record(episode=2)}, {})  # without the sighting, as when that was a replay
    suspect = Suspect(Gambler(rate_of, 0), lucky, "wrong_answer", sighting)
    strong = asyncio.run(strengthened(suspect, [beside], 12, 1e9))[0]
    assert (rate_of(lucky), rate_of(strong.episode)) == (0, 0.95)


def test_a_cancel_that_a_queue_had_put_off_is_found_in_a_pair_with_shorter_waits():
    def rate_of(episode):
        return len(episode.sends) == 2 and any(
            event.cancel and 0.02 <= event.wait_s <= 0.07 for event in episode.events
        )

    records = {name: tiny.record(sent_s=0.0, total_s=1.0) for name in CROWDED.sends}
    records["q5"] = tiny.record(sent_s=0.2, total_s=0.5, ending="cancelled", first_token_s=None)
    sizes = []
    for seed in range(20):
        player = Gambler(rate_of, seed, "foreign_canary")
        player.clock_s = 1000 * seed
        suspect = Suspect(player, CROWDED, "foreign_canary", Play(CROWDED, records, {"foreign_canary": ["q0"]}))
        sizes += [form.episode.size for form in asyncio.run(strengthened(suspect, [], 60, 1e9))]
    assert sizes.count(3) >= 17


def test_a_race_at_the_edge_of_its_window_is_moved_into_it_and_keeps_the_wait_that_it_needs():
    def rate_of(episode):
        waits_s = [event.wait_s for event in episode.sends.values() if event.after and event.stage == "sent"]
        return 1.0 if any(0.02 <= wait_s <= 0.07 for wait_s in waits_s) else 0.3 * bool(waits_s)

    at_the_edge = Episode(events=[Event(send="a"), Event(send="b", after="a", wait_s=0.015)])
    for seed in range(5):
        suspect = Suspect(Gambler(rate_of, seed), at_the_edge, "wrong_answer")
        shrunk = asyncio.run(Shrinker(suspect, Rates(Rate(6, 20)), 1e9).shrink())
        assert rate_of(shrunk.suspect.episode) == 1


def test_shrinking_ends_with_its_time_and_says_so():
    suspect = Suspect(Gambler(race(1.0), 0), CROWDED, "wrong_answer")
    shrunk = asyncio.run(Shrinker(suspect, Rates(Rate(10, 10)), 10).shrink())
    assert (shrunk.is_minimal, shrunk.rates.played.hits > 0, suspect.player.clock_s < 20) == (False, True, True)
