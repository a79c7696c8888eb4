"""`ray job submit`, and what Ray keeps of it."""

import json
import secrets
import subprocess
import sys

import pytest
from support.killing import check_against, stored
from support.mock import Mock, says, workload
from support.nodes import ray_cluster
from support.runs import wait_until, write_yaml

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]

SHORT = ["--no-floor", "--sharing=everyone", "--prompt-tokens=300"]
NODES_KEY = f"sk-{secrets.token_hex(12)}"
ASK_RAY = """
import ray
from ray.job_submission import JobSubmissionClient
from ray.util import state
ray.init(address="auto")
print(JobSubmissionClient("http://127.0.0.1:8265").list_jobs(), ray._private.state.actors())
for listing in (state.list_jobs, state.list_actors, state.list_tasks, state.list_workers, state.list_runtime_envs):
    print(listing(address="http://127.0.0.1:8265", detail=True, limit=10_000, raise_on_missing_output=False))
"""
FAULTY_ACTORS = """
import asyncio, sys
from firedamp.cluster.hosting import hosting
from firedamp.spec.keys import Keys
from firedamp.spec.scenario import Tenant
from firedamp.spec.target import Target

async def main(host):
    keys = Keys([Tenant("a")], Target(url="http://unused", api_key_file=["key"]))
    for actor in host.collector(keys), host.driver(None, keys, None, None):
        try:
            await actor.start()
        except Exception as error:
            print("raised", type(error).__name__)

with hosting(sys.argv[1], 1) as host:
    asyncio.run(main(host))
"""


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster(jobs=True) as cluster:
        cluster.add(env={"NODES_KEY": NODES_KEY})
        cluster.add()
        yield cluster


def submit(nodes, words, *options):
    ray = sys.executable, "-c", "from ray.scripts.scripts import main; main()"
    job = "sh", "-c", f"cd {nodes.disk} && {sys.executable} -m firedamp run --yes {' '.join([*words, *SHORT])}"
    command = *ray, "job", "submit", "--address=http://127.0.0.1:8265", *options, "--", *job
    return nodes.head.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def test_a_job_uses_its_cluster_and_leaves_no_key_with_ray(nodes):
    keys = [NODES_KEY, f"sk-{secrets.token_hex(12)}"]
    (nodes.head.disk / "key").write_text(keys[1])
    with Mock(script=workload(lambda request: says(request.answer, 0.3)), host=nodes.host, keys=keys) as mock:
        write_yaml(nodes.head.disk / "job.yaml", url=mock.url, api_key_env="NODES_KEY", api_key_file="key")
        with submit(nodes, ["--target=job.yaml", "--out=job", "--rate=8", "--requests=80"]) as job:
            wait_until(lambda: len(mock.workload) > 10 or job.poll() is not None, 240)
            for driver in nodes.nodes[1].actors("Driver"):
                driver.kill()
            print(shown := job.communicate(timeout=180)[0])
    assert "and replaced it" in shown
    assert "runtime environment" not in shown
    assert {request.peer for request in mock.workload} == {node.address for node in nodes.nodes}
    assert {request.key for request in mock.workload} == set(keys)
    check_against(mock, stored(nodes.head.disk / "job"))

    raised = nodes.head.do(sys.executable, "-c", FAULTY_ACTORS, nodes.address)
    assert [line for line in raised.splitlines() if line.startswith("raised")] == [
        "raised RayTaskError(TypeError)",
        "raised RayTaskError(AttributeError)",
    ]
    told = nodes.head.do(sys.executable, "-c", ASK_RAY)
    assert all(words in told for words in ("--target=job.yaml", "class_name='Driver'", "class_name='Collector'"))
    assert "Driver.equip" not in told  # Ray keeps no record of the call that carries the keys
    assert not any(key in text for key in keys for text in (told, shown, raised))
    for node in nodes.nodes:
        files = [path for path in (node.disk / "r").rglob("*") if path.is_file()]
        assert any(path.name.startswith("python-core-worker") for path in files)
        assert [path for path in files if any(key.encode() in path.read_bytes() for key in keys)] == []


def test_a_key_in_the_jobs_runtime_environment_is_warned_of(nodes):
    environment = json.dumps({"env_vars": {"GIVEN": "sk-in-the-open"}})
    with Mock(host=nodes.host) as mock:
        words = [f"--target={mock.url}", "--api-key-env=GIVEN", "--out=open", "--requests=8"]
        with submit(nodes, words, f"--runtime-env-json={environment}") as job:
            assert "a key is in this Ray job's runtime environment" in job.communicate(timeout=240)[0]
