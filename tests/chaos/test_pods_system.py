"""The chart on real pods, under its own service accounts."""

import json
import os
import signal
import time

import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML
from support.components import shared_data
from support.kubernetes import until
from support.pods import ROOT, processes_of, released, service_ip

pytestmark = [pytest.mark.slow, pytest.mark.real, pytest.mark.timeout(900)]

GAME_DAY = {
    "scenario": "soak",
    "plan": "game-day",
    "chaos": {"enabled": True},
    "args": ["--duration=60s", "--rate=0.5", "--seed=1", "--sharing=everyone"],  # so no reuse audit
}
LONG_SCALE_DOWN = {
    "scenario": {"phases": [{"name": "steady", "duration": "10m", "rate": 1}]},
    "plan": {"faults": [{"kind": "scale-down", "role": "prefill", "count": 1, "at": "1s", "for": "9m"}]},
    "chaos": {"enabled": True},
    "ray": {"mode": "none"},
    "args": ["--no-floor"],
}
LIST_ACTORS = """
import json, ray
ray.init(address="auto")
actors = ray._private.state.actors().values()
print(json.dumps([(actor["ActorClassName"], actor["Address"]["IPAddress"]) for actor in actors]))
"""


@pytest.fixture
def release(tmp_path):
    with released(tmp_path) as made:
        yield made


def names(pods):
    return {pod["metadata"]["name"] for pod in pods}


def test_with_default_values_smoke_passes_on_the_lab(release):
    release.install()
    assert release.finish() == "Complete"
    summary = release.summary()
    assert summary["verdict"] == "pass"
    assert summary["outcomes"]["useful"] >= 20
    (run,) = release.pods("run")
    release.install(prometheusRule={"labels": {"changes": "nothing-in-the-run"}})
    assert names(release.pods("run")) == names([run])


def test_each_run_of_a_cron_job_has_its_own_folder(release):
    release.install(schedule="0 0 29 2 *", ray={"mode": "none"})
    for job in "first", "second":
        release.kubectl("create", "job", job, "--from=cronjob/firedamp-run")
        release.kubectl("wait", f"job/{job}", "--for=condition=Complete", "--timeout=120s")
    assert len(list(release.results.glob("runs/*/report.html"))) == 2


@pytest.mark.parametrize(
    ("mode", "url", "shown"),
    [("watch", "http://{}:9464/metrics", "firedamp_watch_info"), ("locust", "http://127.0.0.1:8089/", "Locust")],
)
def test_a_deployment_serves_and_leaves_a_report_when_it_is_uninstalled(release, mode, url, shown):
    release.install(mode=mode, ray={"mode": "none"})
    until(lambda: release.replicas(mode) == (1, 1), 120, "the pod")
    (pod,) = release.pods("run")
    fetch = ["exec", pod["metadata"]["name"], "--", "/busybox", "wget", "-qO-", url.format(pod["status"]["podIP"])]
    until(lambda: shown in release.kubectl(*fetch, check=False).stdout, 60, url)
    until(lambda: list(release.results.glob("runs/**/run.json")), 60, "a run folder")
    release.uninstall()
    assert until(lambda: list(release.results.glob("runs/**/report.html")), 90, "the report")


def test_game_day_replaces_prefill_pods_and_passes(release):
    release.install(**GAME_DAY)
    until(lambda: release.replicas("lab-prefill") == (2, 2), 120, "the lab")
    before = names(release.pods("lab-prefill"))
    decode = names(release.pods("lab-decode"))
    assert release.finish(720) == "Complete"

    summary = release.summary()
    assert summary["verdict"] == "pass"
    assert [fault["took_effect"] for fault in summary["faults"]] == [True] * 7
    assert release.pods("run")[0]["spec"]["serviceAccountName"] == "firedamp"
    assert release.replicas("lab-prefill") == (2, 2)
    assert before - names(release.pods("lab-prefill"))
    assert names(release.pods("lab-decode")) == decode


def test_a_death_mid_handoff_fails_the_job_once_and_the_notes_fetch_its_report(release, tmp_path):
    stop_early = YAML().load(ROOT / "chaos/game-day.yaml") | {"stop_when": {"forbidden": True}}
    release.install(**GAME_DAY | {"plan": stop_early}, lab={"defects": ["handoff-death"]})
    said = release.follow_notes(tmp_path / "fetched")
    print(said)
    assert "FAIL" in said
    assert release.finish() == "Failed"
    (report,) = (tmp_path / "fetched").glob("runs/*/report.html")
    assert "foreign_canary" in report.read_text()
    assert json.loads(report.with_name("summary.json").read_text())["verdict"] == "fail"

    time.sleep(12)  # a Job's first retry comes after 10 s
    (run,) = release.pods("run")
    (status,) = run["status"]["containerStatuses"]
    assert (status["state"]["terminated"]["exitCode"], status["restartCount"]) == (1, 0)

    claim = release.get("pvc/firedamp-results")["metadata"]["uid"]
    release.uninstall()
    release.install(mode="none")
    kept = release.get("pvc/firedamp-results")["metadata"]
    assert (kept["uid"], kept.get("deletionTimestamp")) == (claim, None)
    release.follow_notes(tmp_path / "later")
    assert [path.read_text() for path in (tmp_path / "later").glob("runs/*/report.html")] == [report.read_text()]


@pytest.fixture
def service(tmp_path_factory):
    """A lab in another namespace, which outlives the release that tests it."""
    with released(tmp_path_factory.mktemp("service")) as made:
        made.install(schedule="0 0 29 2 *")
        until(lambda: [made.replicas(f"lab-{role}") for role in ("prefill", "decode")] == [(2, 2)] * 2, 120, "the lab")
        yield made


def scale_down_and_freeze(release, service):
    """A frozen run can't heal on SIGTERM, so whatever restores the workload is something else."""
    pods = [{"role": "prefill", "selector": "firedamp/role=prefill", "port": 8000}]
    target = {"url": f"http://{service.lab_ip}:8000", "kubernetes": {"namespace": service.namespace, "pods": pods}}
    release.install(**LONG_SCALE_DOWN, target=target)
    try:
        until(lambda: service.replicas("lab-prefill") == (1, 1), 120, "the scale-down")
    finally:
        print(release.logs())
    (run,) = release.pods("run")
    processes = processes_of(run)
    assert processes
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    return run["metadata"]["name"]


def test_the_guardian_restores_a_workload_when_the_runs_pod_is_destroyed(release, service):
    run = scale_down_and_freeze(release, service)
    release.kubectl("delete", "pod", run, "--force", "--grace-period=0")
    deleted_at = time.monotonic()
    time.sleep(5)
    assert service.replicas("lab-prefill") == (1, 1)
    until(lambda: service.replicas("lab-prefill") == (2, 2), 55, "the guardian")
    print(f"Ready again {time.monotonic() - deleted_at:.1f} s after the run's pod was deleted")
    print(release.logs("guardian"))
    assert release.finish() == "Failed"
    assert names(release.pods("run")) <= {run}


@pytest.mark.parametrize("how", ["uninstall", "upgrade"])
def test_taking_the_roles_away_restores_a_workload_first(release, service, how):
    scale_down_and_freeze(release, service)
    release.kubectl("scale", "deployment/firedamp-guardian", "--replicas=0")  # which leaves only the hook
    assert (service.replicas("lab-prefill")[0], len(service.get("roles")["items"])) == (1, 3)
    if how == "uninstall":
        release.uninstall()
    else:
        release.install(mode="none")
    assert (service.replicas("lab-prefill")[0], names(service.get("roles")["items"])) == (2, {"firedamp"})


def play_the_operator(release, address):
    """Makes the head's Service and the pods of the RayCluster, with the `ray start` that KubeRay would write."""
    spec = release.get("raycluster/firedamp")["spec"]
    head, (workers,) = spec["headGroupSpec"], spec["workerGroupSpecs"]
    service = {"clusterIP": address, "selector": head["template"]["metadata"]["labels"], "ports": [{"port": 6379}]}
    items = [{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "firedamp-head-svc"}, "spec": service}]
    join = f"until ray health-check --address={address}:6379; do sleep 1; done; ray start --address={address}:6379"
    for group, start in [(head, "ray start --head"), *[(workers, join)] * workers["replicas"]]:
        pod = json.loads(json.dumps(group["template"])) | {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"]["generateName"] = "ray-"
        flags = " ".join(f"--{flag}={value}" for flag, value in group["rayStartParams"].items())
        pod["spec"]["containers"][0]["command"] = ["bash", "-c", f"{start} {flags} --node-ip-address=$POD_IP --block"]
        items.append(pod)
    release.kubectl("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": items})


@pytest.mark.ray
def test_a_run_joins_the_ray_cluster_and_keeps_its_results(release):
    definition = shared_data("crds/kuberay/ray.io_rayclusters.yaml")
    release.kubectl("apply", "--server-side", "-f", definition)
    until(lambda: not release.kubectl("get", "rayclusters", check=False).returncode, 30, "the definition")
    address = service_ip()
    release.install(
        ray={"mode": "kuberay", "kuberay": {"workers": 1, "resources": {"requests": {"cpu": "50m"}}}},
        hostAliases=[{"ip": address, "hostnames": [f"firedamp-head-svc.{release.namespace}.svc"]}],
        args=["--concurrency=6"],
    )
    play_the_operator(release, address)
    assert release.finish() == "Complete"
    assert release.summary()["verdict"] == "pass"
    rows = pq.read_table(list(release.results.glob("runs/*/requests/*.parquet"))).to_pylist()
    assert sum(row["role"] == "workload" for row in rows) == 24

    (run,), (head,), (worker,) = (release.pods(component) for component in ("run", "ray-head", "ray-worker"))
    pod = worker["metadata"]["name"]
    listing = release.kubectl("exec", pod, "--", "python", "-c", LIST_ACTORS).stdout.splitlines()[-1]
    run_ip, head_ip, worker_ip = (node["status"]["podIP"] for node in (run, head, worker))
    actors = json.loads(listing)
    assert [ip for kind, ip in actors if kind == "Collector"] == [run_ip]
    drivers = [ip for kind, ip in actors if kind == "Driver"]
    assert sorted(drivers) == sorted([run_ip, head_ip, worker_ip])
    ask = ["ray", "health-check", f"--address={address}:6379"]
    assert not release.kubectl("exec", pod, "--", *ask, check=False).returncode
    assert release.kubectl("exec", pod, "--", "env", "RAY_AUTH_TOKEN=wrong", *ask, check=False).returncode
