"""What each fault does to the processes of real pods."""

import time

import pytest
from support.fleet import Fleet, Site
from support.kubernetes import until
from support.mock import Mock, says
from support.pods import real_cluster

pytestmark = [pytest.mark.slow, pytest.mark.real]

KILL, DRAIN = ({"kind": kind, "role": "prefill", "for": "1s"} for kind in ("kill", "drain"))
# Ticks for as long as it lives, and takes five seconds to finish its work once it is asked to stop.
PATIENT = """trap 'echo term $EPOCHREALTIME >>/log/$HOSTNAME; left=50' TERM
while [[ -z $left ]] || ((left--)); do echo tick $EPOCHREALTIME >>/log/$HOSTNAME; sleep 0.1; done
echo done $EPOCHREALTIME >>/log/$HOSTNAME"""


@pytest.fixture
def site(tmp_path):
    fleet = Fleet(real_cluster())
    with Mock(script=lambda request: says(request.answer, 0.2)) as mock:
        yield Site(fleet, mock, tmp_path)
    fleet.cluster.kubectl("-n", fleet.namespace, "delete", "deployments,pods", "--all", "--force", "--grace-period=0")


def deploy(site, script):
    mounts = {"usr": "/usr", "bin": "/bin", "lib": "/lib", "lib64": "/lib64", "log": str(site.folder)}
    container = {
        "name": "engine",
        "image": "localhost/busybox:1",
        "command": ["/bin/bash", "-c", script],
        "volumeMounts": [{"name": name, "mountPath": f"/{name}", "readOnly": name != "log"} for name in mounts],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in mounts.items()]
    site.fleet.deploy("prefill", 2, {"containers": [container], "volumes": volumes}, role="prefill")
    return site.fleet.ready()


def restarts(fleet):
    return sorted(pod["status"]["containerStatuses"][0]["restartCount"] for pod in fleet.pods().values())


@pytest.mark.parametrize("fault", [KILL, DRAIN], ids=["kill", "drain"])
def test_a_kill_cuts_work_off_and_a_drain_lets_it_finish(site, fault):
    before = deploy(site, PATIENT)
    run = site.run(site.target(), site.plan(fault))
    assert run.verdict == "pass"
    assert run.manifest["images"]["prefill"][0].count("sha256:") == 1
    (gone,) = before - site.fleet.ready()
    time.sleep(6)
    log = dict(line.split() for line in (site.folder / gone).read_text().splitlines())
    print(f"It lived for {float(log['tick']) - float(log['term']):.1f} s after SIGTERM")
    assert ("done" in log) == (fault is DRAIN)


@pytest.mark.parametrize("after", ["exit 1", "sleep 1000; exit"], ids=["container-restarts", "process-restarts"])
def test_a_named_process_is_killed_and_its_pod_stays(site, after):
    before = deploy(site, f"sleep 1000; echo $? >/log/$HOSTNAME; {after}")
    run = site.run(site.target(), site.plan(KILL | {"process": "sleep"}))
    assert run.verdict == "pass"
    (killed,) = (name for name in before if (site.folder / name).exists())
    assert (site.folder / killed).read_text() == "137\n"
    assert f"killed sleep in {killed}" in run.summary["faults"][0]["detail"]
    until(lambda: restarts(site.fleet) == [0, after == "exit 1"] and site.fleet.ready() == before, 30, "the pods")


def test_a_pod_that_stays_ready_without_its_process_has_not_recovered(site):
    deploy(site, "sleep 1000; exec tail -f /dev/null")
    run = site.run(site.target(recover_within="3s"), site.plan(KILL | {"process": "sleep"}))
    assert run.findings == {("no_recovery", "fail")}


def test_a_process_that_cannot_be_killed_is_refused_before_any_load(site):
    deploy(site, "sleep 1000; exit")
    assert "runs no scheduler, but: bash, sh, sleep" in site.refusal(
        site.target(), site.plan(KILL | {"process": "scheduler"})
    )
    assert "first process of its container" in site.refusal(site.target(), site.plan(KILL | {"process": "bash"}))
    assert "cannot run a shell in" in site.refusal(
        site.target(container="other"), site.plan(KILL | {"process": "sleep"})
    )
