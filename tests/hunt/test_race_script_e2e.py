"""The script of a finding, on servers that have its symptom, that lack it, and that only come near it."""

import ast
import itertools

import msgspec
import pytest
from support import tiny
from support.hunts import script
from support.mock import DONE, SILENCE, delta, refusal, says, stream

from firedamp.record.folder import RunFolder
from firedamp.record.hunt import Geometry, Hunt, HuntFinding, Rate, Rates
from firedamp.report.repro.race_files import write_race_files
from firedamp.spec.episode import Episode, Event, Request
from firedamp.spec.target import Target

CANCELLED_AND_RETRIED = [
    Event(send="a", request=Request(logprobs=1)),
    Event(cancel="a", wait_s=0.01),
    Event(send="b", retry_of="a", after="a", stage="ended", wait_s=0.02),
]


def status(folder, url, symptom, events=CANCELLED_AND_RETRIED):
    target = Target(url="http://127.0.0.1:1", model="mock", context_tokens=2048)
    episode = Episode(events=events, plays=3, fill_tokens=1000)
    sighting = {"first_events": 3, "first_request": "r1", "after_requests": 1, "after_s": 1}
    found = HuntFinding(symptom=symptom, episode=episode, rates=Rates(Rate(9, 10)), **sighting)
    write_race_files(found, 1, tiny.manifest(target=target, hunt=Hunt(geometry=Geometry())), RunFolder(folder), 1)
    ast.parse((folder / "finding-1.py").read_text(), feature_version=(3, 8))
    return script(folder / "finding-1.py", url).returncode


def to_a_quick_retry(reply):
    """Goes wrong on the second of two like requests, if the first was given no time to end."""
    began = {}

    def answer(request):
        if request.prompt in began:
            return reply if request.at - began[request.prompt] < 0.25 else None
        began[request.prompt] = request.at
        return says(request.answer, after_s=0.3) if "logprobs" in request.body and reply.status != 200 else None

    return answer


@pytest.mark.parametrize(
    ("symptom", "reply", "expected"),
    [
        ("hang", stream(SILENCE), 1),
        ("false_success", says("Ticket"), 1),  # with no count of tokens
        ("false_success", stream(delta(finish="content_filter"), DONE), 0),
        ("error", refusal(500, "boom"), 1),
        ("error", refusal(429, "slow down"), 2),
    ],
)
def test_it_exits_1_only_on_its_symptom(serve, tmp_path, symptom, reply, expected):
    mock = serve(to_a_quick_retry(reply), honours=("min_tokens",))
    assert status(tmp_path, mock.url, symptom) == expected


def test_a_fault_that_is_rarer_than_it_was_in_the_hunt_still_shows(serve, tmp_path):
    """Three plays are asked for, and only every third goes wrong."""
    retries, failing = itertools.count(1), to_a_quick_retry(refusal(500, "boom"))

    def answer(request):
        reply = failing(request)
        return None if reply and reply.status == 500 and next(retries) % 3 else reply

    assert status(tmp_path, serve(answer).url, "error") == 1


def test_waits_that_just_miss_the_window_here_are_varied_until_they_meet_it(serve, tmp_path):
    began_at = [0.0]

    def answer(request):
        if "logprobs" in request.body:
            began_at[0] = request.at
            return says(request.answer, after_s=0.15)
        return refusal(500, "boom") if 0.015 < request.at - began_at[0] < 0.14 else None

    together = [Event(send="a", request=Request(logprobs=1)), Event(send="b", after="a", request=Request())]
    assert status(tmp_path, serve(answer).url, "error", together) == 1


def test_a_slow_reader_does_not_pause_for_each_chunk_that_has_already_come(serve, tmp_path):
    """At half a second each, these would outlast the test."""
    mock = serve(lambda request: stream(*[delta("a")] * 1000, delta(finish="stop"), DONE))
    assert status(tmp_path, mock.url, "false_success", [Event(send="a", request=Request(slow_reader=True))]) == 1


def test_a_right_refusal_at_the_limit_is_no_fault(serve, tmp_path):
    events = [Event(send="a", request=Request(prompt_tokens=2050))]
    assert status(tmp_path, serve(context_tokens=1500).url, "hang", events) == 0


def test_a_target_that_answers_nothing_is_not_tested(serve, tmp_path):
    assert status(tmp_path, serve(lambda request: stream(SILENCE)).url, "hang") == 2


def test_bodies_have_no_spaces_that_firedamp_did_not_send(serve, tmp_path):
    mock = serve(lambda request: says("Ticket") if request.body.get("logprobs") else None)
    status(tmp_path, mock.url, "false_success", [Event(send="a", request=Request(logprobs=1))])
    sizes = [(int(each.headers["content-length"]), len(msgspec.json.encode(each.sent))) for each in mock.requests]
    assert sizes and all(sent == compact for sent, compact in sizes)
