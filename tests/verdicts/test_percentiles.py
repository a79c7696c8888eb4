import numpy as np
import pytest

from firedamp.judge.capacity.step_result import percentiles
from firedamp.judge.stats.buckets import counts, quantile, step_of


def test_a_steps_table_and_its_objectives_take_a_percentile_alike():
    times_s = np.array([1.0] * 9 + [8.0])
    by_step = {step: count for (step,), count in counts(step_of(times_s)).items()}
    assert percentiles(times_s) == {"p50": 1.0, "p90": 1.0, "p95": 8.0, "p99": 8.0}
    assert [quantile(by_step, share) for share in (0.9, 0.95)] == pytest.approx([1.0, 8.0], rel=0.01)
