"""Runs on a Ray cluster whose nodes share neither disk nor clock. Its head has no CPUs."""

import ssl
import subprocess
import time
from collections import Counter

import pytest
from support.killing import stored
from support.mock import Mock
from support.nodes import ray_cluster
from support.runs import Run, wait_until, write_yaml
from support.traces import mooncake

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]

FLAGS = ["--no-floor", "--sharing=everyone"]
SHORT = [*FLAGS, "--prompt-tokens=300"]
# A wrong calendar for a node's Python workers.
THREE_DAYS_BEHIND = """
import datetime, sys, time
if any("default_worker" in word for word in sys.orig_argv):
    true_time = time.time
    time.time = lambda: true_time() - 3 * 86400
    import firedamp.drive.exchange
    class Behind:
        fromtimestamp = datetime.datetime.fromtimestamp
        def now(tz):
            return datetime.datetime.fromtimestamp(time.time(), tz)
    firedamp.drive.exchange.datetime = Behind
"""


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster() as cluster:
        cluster.add(cpus=0)
        cluster.add()
        cluster.add(files={"sitecustomize.py": THREE_DAYS_BEHIND})
        yield cluster


def peers(requests):
    return Counter(request.peer for request in requests)


def test_drivers_are_spread_evenly_and_keep_the_runs_time(nodes):
    _, one, other = nodes.nodes
    pace = "--rate=10", "--requests=40", "--workers=4"
    with Mock(host=nodes.host) as mock, nodes.run("even", "--target", mock.url, *pace, *SHORT) as run:
        assert run.finish() == 0
    assert peers(mock.workload) == {one.address: 20, other.address: 20}
    rows, ahead_s = stored(run.folder), time.time() - time.monotonic()
    assert max(abs(rows[seen.id]["sent_at"].timestamp() - seen.at - ahead_s) for seen in mock.requests) < 2
    offsets_s = [seen.at - rows[seen.id]["sent_s"] for seen in mock.workload]
    assert max(offsets_s) - min(offsets_s) < 2
    assert max(rows[seen.id][name] for seen in mock.workload for name in ("late_s", "total_s")) < 3


def test_a_target_on_loopback_keeps_the_drivers_beside_it(nodes):
    with nodes.run("lab", "--requests=12", "--workers=2", *SHORT) as run:
        assert run.finish() == 0
        assert "all drivers stay on this node" in run.shown
    assert Run(run.folder).outcomes - {"unproven"} == {"useful"}  # the lab misses one code in twenty


@pytest.mark.parametrize("source", [{"api_key_file": "rotating"}, {"api_key_command": 'cat "$KEY_PATH"'}])
def test_keys_a_ca_and_a_trace_need_be_on_the_runs_node_only(nodes, source):
    disk, name = nodes.head.disk, next(iter(source))
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=mock"
    files = f"-addext subjectAltName=IP:{nodes.host} -keyout tls.pem -out ca.pem"
    subprocess.run(f"{request} {files}".split(), check=True, capture_output=True, cwd=disk)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(disk / "ca.pem", disk / "tls.pem")
    mooncake(disk / "trace.jsonl", *((200 * at, 400, 64, [at]) for at in range(60)))
    (disk / "rotating").write_text("sk-first-key")
    with Mock(host=nodes.host, tls=tls, keys=["sk-first-key"]) as mock:
        write_yaml(disk / "private.yaml", url=mock.url, ca_file="ca.pem", **source)
        flags = "--target=private.yaml", "--trace=trace.jsonl", *FLAGS
        with nodes.run(name, *flags, env={"KEY_PATH": "rotating"}) as run:
            wait_until(lambda: sum(seen.peer != nodes.head.address for seen in mock.requests) > 8, 180)
            (disk / "rotating").write_text("sk-second-key")
            mock.keys = ["sk-second-key"]
            run.finish()
    result = Run(run.folder)
    assert result.manifest["workers"] == 2
    assert len(result.workload) == 60
    assert {seen.key for seen in mock.requests[-20:]} == {"sk-second-key"}
    assert peers(mock.requests[-20:]).keys() == {node.address for node in nodes.nodes[1:]}
    assert {row["refusal"] for row in result.workload} == {None, "credentials"}
    assert "sk-second-key" not in result.everything()


OTHER_VERSION = {"firedamp-9.9.dist-info/METADATA": "Name: firedamp\nVersion: 9.9\n"}
NO_FIREDAMP = {"firedamp/__init__.py": "raise ModuleNotFoundError('No module named firedamp')"}


def test_nodes_are_checked_before_any_prompt_and_when_they_join():
    with ray_cluster() as cluster:
        cluster.add(cpus=0)
        first = cluster.add()
        with (
            Mock(host=cluster.host) as mock,
            cluster.run("late", "--target", mock.url, "--rate=3", "--duration=9m", *SHORT) as run,
        ):
            wait_until(lambda: mock.workload, 180)
            missing, other, good = cluster.add(files=NO_FIREDAMP), cluster.add(files=OTHER_VERSION), cluster.add()
            first.kill()
            wait_until(lambda: good.address in peers(mock.workload), 120)
            assert peers(mock.workload).keys() == {first.address, good.address}
            shown = " ".join(run.shown.split())
            assert f"Ray node {missing.address}" in shown and "has no working Firedamp (ModuleNotFoundError" in shown
            assert "has Firedamp 9.9, and this run has Firedamp 0." in shown
            good.kill()
            wait_until(lambda: cluster.head.address in peers(mock.workload), 120)
        missing.kill()
        with Mock(host=cluster.host) as mock, cluster.run("refused", "--target", mock.url, *SHORT) as run:
            assert run.finish() == 2
            shown = " ".join(run.shown.split())
            assert f"Ray node {other.address}" in shown and "has Firedamp 9.9, and this run has Firedamp 0." in shown
        assert mock.requests == []
