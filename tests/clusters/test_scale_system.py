import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def holds(benchmark, *arguments):
    script = Path(__file__).parents[2] / "benchmarks" / benchmark
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_collector_has_room_for_50_000_requests_a_second():
    holds("collector.py")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("arguments", ["", "--mix leaking --killed --also compare repro", "--mix lost"])
def test_ten_million_rows_are_read_in_under_a_gigabyte_and_in_linear_time(arguments):
    holds("report_memory.py", *arguments.split())


@pytest.mark.ray
@pytest.mark.timeout(3600)
def test_a_million_requests_end_within_a_tenth_of_the_memory_at_100_000():
    holds("run_memory.py")
