import numpy as np
import pytest

from firedamp.judge.stats.buckets import counts, quantile
from firedamp.judge.stats.histograms import Histograms
from firedamp.record.steps import step_of


def test_a_steps_table_and_its_objectives_take_a_percentile_alike():
    times_s = np.array([1.0] * 9 + [8.0])
    by_step = {step: count for (step,), count in counts(step_of(times_s)).items()}
    (table := Histograms()).add(np.zeros(10, int), times_s, np.ones(10, int))
    of_objectives = [quantile(by_step, share) for share in (0.9, 0.95)]
    assert [table.spreads()[0][name] for name in ("p90", "p95")] == of_objectives == pytest.approx([1.0, 8.0], rel=0.01)
