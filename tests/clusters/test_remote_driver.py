"""What a driver must take from the run, since its own machine has another calendar and other files."""

import asyncio
import pickle
import time

import pytest
from msgspec.structs import replace
from support import tiny
from support.mock import Mock

from firedamp.cluster import key_relay
from firedamp.drive import driver as driving
from firedamp.drive.key_refresher import Refresher
from firedamp.drive.protocols import Lease
from firedamp.spec.keys import Keys
from firedamp.traffic.arrivals import Share


class Sink:
    def __init__(self, answers_in_s=0.0):
        self._answers_in_s = answers_in_s

    async def accept(self, rows, claim):
        return claim.batch

    async def spend(self, tokens):
        await asyncio.sleep(self._answers_in_s)
        return True


def send_one(lease, sink):
    async def main(url):
        run = tiny.manifest(target=replace(tiny.manifest().target, url=url), max_total_tokens=10**6)
        driver = driving.Driver(run, Keys([], run.target), sink, Share())
        await driver.start()
        await driver.renew(lease)
        record = await driver.launch(driver.recipes.workload(0, 0)).done
        await driver.close()
        return record

    with Mock() as mock:
        return asyncio.run(main(mock.url)), mock.requests


def test_the_send_time_is_on_the_runs_calendar():
    record, _ = send_one(Lease(100.0, zero_unix_s=1_000_000.0), Sink(0.2))
    assert 1_000_100.2 <= record.sent_at.timestamp() < 1_000_105


def test_nothing_is_sent_on_a_budgets_answer_that_comes_after_the_lease(monkeypatch):
    monkeypatch.setattr(driving, "LEASE_S", 0.3)
    record, seen = send_one(Lease(0.0), Sink(0.4))
    assert (record.ending, seen) == ("unsent", [])


@pytest.mark.parametrize("lost", [False, True])
def test_the_run_fetches_a_key_once_for_all_its_drivers(tmp_path, lost):
    key, runs, tenant = tmp_path / "key", tmp_path / "runs", tiny.TENANTS[0]
    key.write_text("sk-first")
    keys = Keys([tenant], replace(tiny.manifest().target, api_key_command=[f"echo >> {runs}; cat {key}"]))
    copies = [pickle.loads(pickle.dumps(key_relay.for_driver(keys))) for _ in range(2)]
    key.unlink() if lost else key.write_text("sk-second")

    async def main():
        runs_own, failures = Refresher(keys), []
        for theirs in copies:
            serving = asyncio.create_task(key_relay.serve(key_relay.KeyRelay(theirs).next_request, keys, runs_own))
            await (refresher := Refresher(theirs)).after_refusal(tenant.name, "sk-first")
            failures.append(refresher.failure(tenant.name))
            serving.cancel()
        return failures

    failures = asyncio.run(main())
    assert {each.of(tenant.name) for each in (keys, *copies)} == {"sk-first" if lost else "sk-second"}
    if lost:
        assert all("exited with status 1" in failure for failure in failures)
    else:
        assert runs.read_text() == "\n\n"
        assert {each.redact("sk-first sk-second") for each in (keys, *copies)} == {"[key] [key]"}


def test_a_keys_age_does_not_depend_on_the_drivers_calendar(tmp_path, monkeypatch):
    (tmp_path / "key").write_text("sk-first")
    keys = Keys(tiny.TENANTS[:1], replace(tiny.manifest().target, api_key_file=[str(tmp_path / "key")]))
    theirs = key_relay.for_driver(keys)
    monkeypatch.setattr(time, "time", lambda: 1000.0)

    async def arrive():
        key_relay.KeyRelay(theirs)

    asyncio.run(arrive())
    assert 995 < theirs.sources[tiny.TENANTS[0].name].asked_at <= 1000
