import json

from wire.helpers import body_of


def build(prompt, *, stream=False, extra=None):
    return body_of(*prompt, model='é"', max_tokens=5, stream=stream, extra=extra)


def test_the_body_is_json_of_the_stated_size():
    body = build([b"one\\n", b"two"])
    data = b"".join(body.chunks)
    assert len(data) == body.size
    assert json.loads(data) == {
        "model": 'é"',
        "max_tokens": 5,
        "temperature": 0,
        "stream": False,
        "messages": [{"role": "user", "content": "one\ntwo"}],
    }


def test_a_stream_asks_for_usage():
    assert json.loads(b"".join(build([], stream=True).chunks))["stream_options"] == {"include_usage": True}


def test_extra_fields_override_all_but_the_prompt():
    data = b"".join(build([b"hi"], extra={"min_tokens": 5, "temperature": 1, "messages": []}).chunks)
    assert (json.loads(data)["min_tokens"], json.loads(data)["temperature"], data.count(b"messages")) == (5, 1, 1)


def test_the_prompt_is_not_copied():
    block = b"x" * 2**20
    assert any(chunk is block for chunk in build([block]).chunks)
