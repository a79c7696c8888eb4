import importlib.util
import subprocess
import sys

import pytest
from support.components import require
from support.fuzzing import PARSERS, ROOT


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("parser", PARSERS)
def test_ten_minutes_of_fuzzing_finds_no_crash_or_hang(tmp_path, parser):
    require(importlib.util.find_spec("atheris"), "atheris")
    command = [sys.executable, "-m", "support.fuzzing", parser, tmp_path, "-max_total_time=600", "-seed=1"]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, errors="replace")
    print(done.stderr[-300:])
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize("parser", PARSERS)
def test_each_target_takes_its_seeds(tmp_path, parser):
    parse, seeds = PARSERS[parser](tmp_path)
    assert seeds
    for seed in b"", *seeds[:5]:
        parse(seed)
