"""A run that plans more open requests than it has files for is refused."""

import re

import pytest
from support import tiny

from firedamp.runner.file_limit import check_file_limit
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Fault, Plan
from firedamp.spec.scenario import Phase, Scenario
from firedamp.wire import open_files


def check(monkeypatch, pace, faults=(), workers=1, in_one_process=False, files=1024):
    monkeypatch.setattr(open_files, "raise_limit", lambda: files)
    scenario = Scenario(phases=[Phase("calm", 1.0, concurrency=1), Phase("load", 1.0, **pace)])
    manifest = tiny.manifest(scenario=scenario, plan=Plan(faults=list(faults)) if faults else None)
    check_file_limit(manifest, workers, in_one_process=in_one_process)


SATURATE = Fault("saturate-kv", burst=500)


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({"pace": {"concurrency": 2000}}, "a concurrency of 2,000"),
        ({"pace": {"concurrency": 4000}, "workers": 4}, "1,000 requests open in one process"),
        ({"pace": {"concurrency": 2000}, "workers": 4, "in_one_process": True}, "without --ray off"),
        ({"pace": {"rate": 1, "burst": 1500}}, "lower the burst"),
        ({"pace": {"concurrency": 500}, "faults": [SATURATE]}, "a fault's burst of 500"),
        ({"pace": {"rate": 1}, "faults": [SATURATE, Fault("saturate-kv", burst=600, overlap=True)]}, "burst of 1,100"),
    ],
)
def test_too_many_are_refused_and_the_advised_limit_is_enough(monkeypatch, plan, words):
    with pytest.raises(InputError, match="limit of 1,024 open files") as raised:
        check(monkeypatch, **plan)
    assert words in str(raised.value)
    check(monkeypatch, **plan, files=int(re.search(r"ulimit -n (\d+)", str(raised.value))[1]))


@pytest.mark.parametrize(
    "plan",
    [
        {"pace": {"concurrency": 600}},
        {"pace": {"concurrency": 2000}, "workers": 4},
        {"pace": {"concurrency": 2000, "requests": 100}},
        {"pace": {"rate": 5000}},
        {"pace": {"concurrency": 4}, "faults": [SATURATE, SATURATE]},
    ],
)
def test_what_fits_goes_ahead(monkeypatch, plan):
    check(monkeypatch, **plan)
