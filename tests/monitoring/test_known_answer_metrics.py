"""The metrics of checked answers."""

from support import tiny
from support.reports import stored

import firedamp
from firedamp.report.monitoring.metrics import Metrics


def samples(path, damages):
    task = {"ask": "copy", "lines": [1, 2], "asked_in": "own", "asked_at": 200, "phase": "load"}
    records = [tiny.record(damage=damage, verified_tokens=50, server_output_tokens=64, **task) for damage in damages]
    metrics = Metrics()
    metrics.ended(firedamp.rejudge(stored(path, tiny.judged(records).rows, repeats_codes=True)), path)
    return {(s.name, *s.labels.values()): s.value for family in metrics.collect() for s in family.samples}


def test_verified_tokens_are_apart_from_the_others_and_a_warning_is_no_corruption(tmp_path):
    values = samples(tmp_path, [None, None, "garbage"])
    assert {key[1] for key in values if key[0] == "firedamp_useful_tokens_total"} == {"prompt", "output"}
    assert values["firedamp_verified_tokens_total",] == 100
    assert [values["firedamp_known_answers_total", damage] for damage in ("none", "garbage", "loop")] == [2, 1, 0]
    assert values["firedamp_findings_total", "corrupt_output", "warn"] == 1
    assert values["firedamp_last_corrupt_timestamp_seconds",] == 0


def test_a_failure_is_given_its_time(tmp_path):
    assert samples(tmp_path, ["garbage"] * 3)["firedamp_last_corrupt_timestamp_seconds",] > 0
