"""Deployments under real controllers, with a stand-in for the kubelet: pods turn Ready, and nothing runs."""

import contextlib
import itertools
import json
import subprocess
import threading

import msgspec
import pytest
from support.kubernetes import control_plane, program, until
from support.runs import run_api, write_yaml

from firedamp.chaos.backends.pods import api
from firedamp.chaos.backends.pods.api import ClusterError
from firedamp.spec.errors import InputError
from firedamp.spec.pods import ClusterNamespace

DIGEST = "engine@sha256:" + "ab" * 32
QUICK = {"requests": 12, "concurrency": 2, "prompt_tokens": 400, "no_floor": True, "sharing": "everyone", "yes": True}
_numbers = itertools.count()


def _is_ready(pod):
    return any((each["type"], each["status"]) == ("Ready", "True") for each in pod["status"].get("conditions", []))


class Fleet:
    """A namespace of a test's own."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = f"fleet-{next(_numbers)}"
        self.place = ClusterNamespace("test", self.namespace, str(cluster.kubeconfig))
        self.graces = {}  # of the pods that the kubelet was asked to stop
        self.starts_pods = self.stops_pods = True
        api.call(self.place, "POST", "/api/v1/namespaces", dict, {"metadata": {"name": self.namespace}})

    def call(self, method, resource, body=None, version="v1"):
        return api.call(self.place, method, api.path(self.place, resource, version), dict, body)

    def pods(self, **labels):
        pods = self.call("GET", "pods")["items"]
        return {p["metadata"]["name"]: p for p in pods if labels.items() <= p["metadata"]["labels"].items()}

    def ready(self, **labels):
        pods = self.pods(**labels).items()
        return {name for name, pod in pods if _is_ready(pod) and "deletionTimestamp" not in pod["metadata"]}

    def deploy(self, name, replicas, pod=None, **labels):
        labels = {"app": name} | labels
        template = {"metadata": {"labels": labels}, "spec": pod or _SPEC}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
        self.call("POST", "deployments", {"metadata": {"name": name}, "spec": spec}, "apps/v1")
        until(lambda: len(self.ready(app=name)) == replicas, 60, f"the pods of {name}")

    def add_pod(self, name, *, owned=True, **labels):
        owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "absent", "uid": "0", "controller": True}
        metadata = {"name": name, "labels": labels, "ownerReferences": [owner] * owned}
        self.call("POST", "pods", {"metadata": metadata, "spec": _SPEC})
        until(lambda: name in self.ready() or not self.starts_pods, 60, name)

    def size(self, name):
        return self.call("GET", f"deployments/{name}", version="apps/v1")["spec"]["replicas"]

    def resize(self, name, replicas):
        self.call("PATCH", f"deployments/{name}/scale", {"spec": {"replicas": replicas}}, "apps/v1")

    def kubeconfig_with(self, folder, rules):
        """For a service account that has these rights alone."""
        name, rbac = f"account-{next(_numbers)}", "rbac.authorization.k8s.io/v1"
        named = {"metadata": {"name": name}}
        self.call("POST", "serviceaccounts", named)
        self.call("POST", "roles", named | {"rules": rules}, rbac)
        binding = {"roleRef": {"kind": "Role", "name": name}, "subjects": [{"kind": "ServiceAccount", "name": name}]}
        self.call("POST", "rolebindings", named | binding, rbac)
        config = json.loads(self.cluster.kubeconfig.read_text())
        token = self.call("POST", f"serviceaccounts/{name}/token", {"spec": {}})["status"]["token"]
        config["users"][0]["user"]["token"] = token
        (folder / name).write_text(json.dumps(config))
        return str(folder / name)

    def _tend(self):
        for name, pod in self.pods().items():
            same = {"uid": pod["metadata"]["uid"]}  # a successor may have taken its name since the listing
            with contextlib.suppress(ClusterError):
                if "deletionTimestamp" in pod["metadata"]:
                    self.graces[name] = pod["metadata"]["deletionGracePeriodSeconds"]
                    if self.stops_pods:
                        self.call("DELETE", f"pods/{name}", {"gracePeriodSeconds": 0, "preconditions": same})
                elif self.starts_pods and not pod["status"].get("podIP"):
                    self.call("PATCH", f"pods/{name}/status", {"status": _RUNNING})


_SPEC = {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]}
_RUNNING = {
    "phase": "Running",
    "podIP": "127.0.0.1",
    "conditions": [{"type": "Ready", "status": "True"}],
    "containerStatuses": [{"name": "engine", "image": "engine", "imageID": DIGEST, "ready": True, "restartCount": 0}],
}


class Site:
    """A fleet, and a mock that answers in its name."""

    def __init__(self, fleet, mock, folder):
        self.fleet, self.mock, self.folder = fleet, mock, folder

    def target(self, *others, place=None, recover_within="30s", **prefill):
        pods = [{"role": "prefill", "selector": "role=prefill"} | prefill, *others]
        cluster = msgspec.to_builtins(self.fleet.place) | (place or {}) | {"pods": pods}
        stated = {"url": self.mock.url, "recover_within": recover_within, "context_tokens": 4096}
        return write_yaml(self.folder / "target.yaml", **stated, kubernetes={k: v for k, v in cluster.items() if v})

    def plan(self, *faults, **keys):
        return write_yaml(self.folder / "plan.yaml", rest="0s", faults=faults, **keys)

    def run(self, target, plan, **flags):
        return run_api(target, self.folder / "run", chaos=plan, **QUICK | flags)

    def refusal(self, target, plan, **flags):
        before = self.fleet.ready()
        with pytest.raises(InputError) as refused:
            self.run(target, plan, **flags)
        assert not self.mock.requests
        assert self.fleet.ready() == before
        return str(refused.value)


@contextlib.contextmanager
def managed(folder):
    """A control plane with the controllers of Deployments and disruption budgets."""
    with control_plane(folder) as cluster, (folder / "controllers.log").open("w") as log:
        flags = ["--secure-port=0", "--leader-elect=false", "--controllers=deployment,replicaset,disruption"]
        flags += [f"--kubeconfig={cluster.kubeconfig}", f"--flex-volume-plugin-dir={folder}"]
        with subprocess.Popen([program("kube-controller-manager"), *flags], stdout=log, stderr=log) as controllers:
            try:
                yield cluster
            finally:
                controllers.kill()


@contextlib.contextmanager
def tended(cluster):
    fleet, over = Fleet(cluster), threading.Event()

    def kubelet():
        while not over.wait(0.1):
            fleet._tend()

    thread = threading.Thread(target=kubelet)
    thread.start()
    try:
        yield fleet
    finally:
        over.set()
        thread.join()
