import math

import pytest
from msgspec.structs import replace
from support import tiny
from support.tiny import record

from firedamp.judge import floor
from firedamp.judge.columns import Columns
from firedamp.judge.outcomes import judge, with_final_floor
from firedamp.record.manifest import Calibration


def columns(records):
    return Columns(tiny.judged(records).rows, tiny.manifest())


def floor_at(calibration, tokens):
    return float(floor.floor_s(tiny.manifest(calibration=calibration), tokens))


def calibrated(seconds_for, lengths=(1000, 4000, 16_000)):
    records = [record(prompt_tokens=n, first_token_s=seconds_for(n) * slow) for n in lengths for slow in (3, 1, 1.5)]
    return floor.calibrate(columns(records), Calibration())


def test_it_is_half_the_fastest_time_at_each_length():
    calibration = calibrated(lambda n: 0.02 + n / 1000)
    assert [floor_at(calibration, n) for n in (1000, 4000, 16_000)] == pytest.approx([0.51, 2.01, 8.01])


def test_it_stays_under_a_quadratic_and_grows_linearly_beyond():
    def seconds_for(n):
        return n / 10_000 + (n / 4000) ** 2

    calibration = calibrated(seconds_for)
    assert all(floor_at(calibration, n) <= 0.501 * seconds_for(n) for n in range(1000, 99_000, 700))
    assert floor_at(calibration, 160_000) == pytest.approx(10 * floor_at(calibration, 16_000))


def test_only_answers_with_their_own_code_count():
    records = [record(prompt_tokens=n, first_token_s=s) for n, s in ((1000, 1.0), (2000, 2.0))]
    records.append(record(prompt_tokens=2000, first_token_s=0.9, own_code=False))
    assert floor.calibrate(columns(records), Calibration()).fastest_s == {1000: 1.0, 2000: 2.0}


def test_it_does_not_apply_where_overhead_dominates():
    assert math.isnan(floor_at(calibrated(lambda n: 1.0), 16_000))
    calibration = calibrated(lambda n: 1 + n / 4000)
    assert math.isnan(floor_at(calibration, 4000))
    assert floor_at(calibration, 16_000) == pytest.approx(2.5)


def test_a_proven_answer_lowers_it_and_an_unproven_one_does_not():
    calibration = tiny.manifest().calibration
    assert floor.lowered(calibration, columns([record(first_token_s=0.2, own_code=False)])) == calibration
    lowered = floor.lowered(calibration, columns([record(first_token_s=0.2)]))
    assert floor_at(lowered, 10_000) == pytest.approx(0.1)


def test_a_later_floor_clears_only_the_rows_that_it_explains():
    records = [record(first_token_s=0.2), *(record(first_token_s=s, own_code=False) for s in (0.2, 0.05))]
    final = replace(tiny.manifest(), calibration=floor.lowered(tiny.manifest().calibration, columns(records)))
    rows = judge(with_final_floor(tiny.judged(records).rows, final), final).rows
    assert rows["outcome"].to_pylist() == ["useful", "unproven", "forbidden"]
    assert rows["floor_s"].to_pylist() == pytest.approx([0.505, 0.1, 0.1])


def test_one_instant_answer_with_its_ticket_does_not_take_the_floor_away():
    records = [record(first_token_s=0.01), record(first_token_s=0.01, own_code=False)]
    final = replace(tiny.manifest(), calibration=floor.lowered(tiny.manifest().calibration, columns(records)))
    rows = judge(with_final_floor(tiny.judged(records).rows, final), final).rows
    assert rows["outcome"].to_pylist() == ["useful", "forbidden"]
