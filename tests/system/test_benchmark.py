import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.timeout(900)
def test_each_extra_million_token_request_costs_under_six_bare_ones():
    benchmark = Path(__file__).parents[2] / "benchmarks/client_cpu.py"
    done = subprocess.run([sys.executable, benchmark], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
