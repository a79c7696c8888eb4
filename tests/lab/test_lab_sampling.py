"""`n`, log-probabilities and stop strings, on each API that has them."""

import json
import math

import pytest
from lab.harness import chat_body
from lab.racing import race_lab

SAY = 'Answer with only "one two three four".'


@pytest.fixture(scope="module")
def lab():
    with race_lab([], 0) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_is_answered_and_counted(lab, stream):
    answer = lab.chat(SAY, n=3, stream=stream, stream_options={"include_usage": True})
    for index in range(3):
        own = [choice for choice in answer.choices if choice["index"] == index]
        assert (
            "".join((each.get("message") or each["delta"]).get("content", "") for each in own) == "one two three four"
        )
        assert own[-1]["finish_reason"] == "stop"
    assert answer.usage["completion_tokens"] == 12


@pytest.mark.parametrize(("temperature", "distinct"), [(0, 1), (1, 2)])
def test_only_sampled_choices_differ(lab, temperature, distinct):
    body = {"prompt": "Write a long story.", "n": 2, "max_tokens": 30, "temperature": temperature}
    assert len({choice["text"] for choice in lab.call("/v1/completions", body).choices}) == distinct


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "text"), [("o thr", "one tw"), (["four", " two"], "one"), ("four!", SAY[18:-2])])
def test_an_answer_ends_before_its_stop_string(lab, stream, stop, text):
    answer = lab.chat(SAY, stop=stop, stream=stream)
    assert (answer.text(), answer.finish_reason) == (text, "stop")


def test_the_other_apis_stop_too(lab):
    message = json.loads(lab.call("/v1/messages", chat_body(SAY, max_tokens=9, stop_sequences=[" three"])).raw)
    assert message["content"][0]["text"] == "one two"
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " three")
    assert lab.call("/v1/completions", {"prompt": SAY, "stop": " three"}).choices[0]["text"] == "one two"
    response = json.loads(lab.call("/v1/responses", {"input": SAY, "stop": " three"}).raw)
    assert response["output"][0]["content"][0]["text"] == "one two"


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_describe_the_answer(lab, stream):
    answer = lab.chat(SAY, logprobs=True, top_logprobs=20, stream=stream)
    entries = [entry for choice in answer.choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
    assert "".join(entry["token"] for entry in entries) == answer.text()
    for entry in entries:
        assert len(entry["top_logprobs"]) == 20
        assert sum(math.exp(each["logprob"]) for each in entry["top_logprobs"]) <= 1


def test_the_other_apis_give_logprobs_too(lab):
    scores = lab.call("/v1/completions", {"prompt": SAY, "logprobs": 2}).choices[0]["logprobs"]
    assert [len(top) for top in scores["top_logprobs"]] == [2] * 4
    response = json.loads(lab.call("/v1/responses", {"input": SAY, "include": ["message.output_text.logprobs"]}).raw)
    assert len(response["output"][0]["content"][0]["logprobs"]) == 4


@pytest.mark.parametrize("fields", [{"n": 0}, {"n": 129}, {"top_logprobs": 21}, {"stop": 7}])
def test_a_value_out_of_range_is_refused(lab, fields):
    assert lab.chat(SAY, **fields).status == 400
