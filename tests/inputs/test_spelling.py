"""Counts and shares are read as they are meant, or the message shows how to write them."""

import pytest

from firedamp import api
from firedamp.api.keywords import read_options
from firedamp.spec.errors import InputError
from firedamp.spec.plan import load_plan
from firedamp.spec.scenario import load_scenario

PHASES = "phases: [{name: a, duration: 1s, rate: 1}]\n"


@pytest.fixture
def read(tmp_path):
    def read(text, load=load_scenario):
        (tmp_path / "mine.yaml").write_text(text)
        return load(str(tmp_path / "mine.yaml"))

    return read


@pytest.mark.parametrize(
    ("typed", "meant"), [("1k", 1000), ("2.5K", 2500), ("1M", 10**6), ("1,000", 1000), ("12,000,000", 12 * 10**6)]
)
def test_a_count_is_the_same_in_a_flow_mapping_a_block_and_a_flag(read, typed, meant):
    flow = read(f"phases: [{{name: a, requests: {typed}, concurrency: 1k}}]").phases
    block = read(f"phases:\n- name: a\n  concurrency: 1,000\n  requests: {typed}").phases
    assert flow == block
    assert flow[0].requests == read_options(requests=typed).overrides.requests == meant


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("[1,000, 2,000]", ["1,000", "2,000"]),
        ("[500, 1,500]", ["500", "1,500"]),
        ("[1,000, 2k]", ["1,000", "2k"]),
        ("[1,500]", ["1", "500"]),
        ("[100,200]", ["100", "200"]),
    ],
)
def test_numbers_in_a_flow_list(read, typed, meant):
    assert read(f"{PHASES}prompt_tokens: {{uniform: {typed}}}").prompt_tokens.uniform == meant


def test_free_form_fields_keep_yamls_reading(read):
    assert read(PHASES + "tenants: [{name: a, body: {ids: [1,200,300]}}]").tenants[0].body == {"ids": [1, 200, 300]}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (PHASES + "objectives: [{useful_share: 99}]", "write 99% or 0.99"),
        (PHASES + "objectives: [{total: 1s, met_by: 99.9}]", "write 99.9% or 0.999"),
        (PHASES + "objectives: [{leak_rate_under: 1}]", "write it like 1% or 0.01"),
        (PHASES + "objectives: [{useful_share: 99,9%}]", "write 99.9%"),
        (PHASES + "stream_share: 50", "write 50% or 0.5"),
        (PHASES + "drift: {idle_kv: 5}", "write 5% or 0.05"),
        (PHASES + "prompt_tokens: {uniform: [0,5% of context, 9k]}", "write 0.5% of context"),
        ("phases: [{name: a, duration: 1s, rate: 0,5}]", "phases.0.rate: '0,5' is not a number; write 0.5"),
        ("phases: [{name: a, duration: 1s, rate: 1,500/min}]", "write 1500/min or 1.5/min"),
        ("phases: [{name: a, duration: 1,5s, rate: 1}]", "write 1.5s"),
        ("phases: [{name: a, duration: 1s, rate: 1, weights: {tenant-1: 0,5}}]", "write 0.5"),
        *(
            (f"phases: [{{name: a, rate: 1, requests: {typed}}}]", "write it like 1000, 1,000 or 1k")
            for typed in ("1.000", "5m", "1,5", "1.500k")
        ),
    ],
)
def test_what_is_in_doubt_gets_the_right_spelling(read, text, advice):
    with pytest.raises(InputError, match=r"mine.yaml, line \d") as raised:
        read(text)
    assert advice in str(raised.value)


def test_a_plan_is_read_alike(read):
    assert read("faults: [{kind: saturate-kv, burst: 1,000}]", load_plan).faults[0].burst == 1000
    with pytest.raises(InputError, match=r"write 80% or 0\.8"):
        read("faults: [{kind: saturate-kv}]\nstop_when: {useful_share_under: 80}", load_plan)


@pytest.mark.parametrize(("flags", "advice"), [({"useful_share": "99"}, "99% or 0.99"), ({"rate": "0,5"}, "write 0.5")])
def test_a_flag_gets_the_right_spelling(flags, advice):
    with pytest.raises(InputError, match=advice):
        api.capacity(**flags)
