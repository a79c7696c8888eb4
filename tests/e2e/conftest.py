import contextlib
import itertools

import pytest
from support.mock import Mock, workload
from support.runs import run_api, write_yaml

SMALL = {"requests": 4, "concurrency": 4, "prompt_tokens": 400}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def serve():
    """Starts mocks, which stop with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Mock(*arguments, **options))


@pytest.fixture
def run(tmp_path):
    """A run in this process: small unless it has a scenario, and with no floor unless asked, since mocks are quick."""
    numbers = itertools.count()

    def run(target, scenario=None, **flags):
        flags = {"no_floor": True, "seed": 1} | ({} if scenario else SMALL) | flags
        return run_api(getattr(target, "url", target), tmp_path / f"run-{next(numbers)}", scenario, **flags)

    return run


@pytest.fixture
def play(serve, run):
    """A small run whose workload meets this script."""
    return lambda script, **flags: run(serve(workload(script)), **flags)


@pytest.fixture
def scenario(tmp_path):
    def scenario(requests=4, concurrency=4, **fields):
        phases = [{"name": "load", "requests": requests, "concurrency": concurrency}]
        return write_yaml(tmp_path / "scenario.yaml", **{"prompt_tokens": 400, "phases": phases} | fields)

    return scenario


@pytest.fixture
def keys(monkeypatch):
    """Two keys, by the variables that hold them."""
    keys = {"KEY_A": "sk-alpha-7Hq2Lm9XwZ4", "KEY_B": "sk-bravo/3Vt8+Rp5KcY1"}
    for name, key in keys.items():
        monkeypatch.setenv(name, key)
    return keys
