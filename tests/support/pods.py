"""Real pods: the chart on a one-node cluster, with this checkout mounted in place of an image.

The cluster lives in private namespaces, so the tests must run inside `with-kubernetes`, as .ci/full has them do.
"""

import contextlib
import itertools
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

from support.components import require
from support.kubernetes import BIN, Cluster, until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/firedamp"
USER = 10001  # the chart's

_service_ips = (f"10.96.0.{last}" for last in itertools.count(10))


def real_cluster():
    state = os.environ.get("KUBE_STATE")
    return Cluster(Path(require(state, "with-kubernetes, around pytest,")) / "kubeconfig")


def service_ip():
    """The cluster has no DNS, so a Service is given an address that is known beforehand."""
    return next(_service_ips)


def stand_in_for_the_image():
    """Values that bring Python and the product into busybox. A mount point's parents are open to all."""
    folders = sorted({"/usr", "/bin", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(ROOT)})
    mounts = {f"host-{at}": folder for at, folder in enumerate(folders) if Path(folder).exists()}
    return {
        "image": {"repository": "localhost/busybox", "tag": "1", "pullPolicy": "Never"},
        "extraVolumes": [{"name": name, "hostPath": {"path": folder}} for name, folder in mounts.items()],
        "extraVolumeMounts": [{"name": name, "mountPath": path, "readOnly": True} for name, path in mounts.items()],
        "extraEnv": [{"name": "PATH", "value": f"{sys.prefix}/bin:/usr/bin:/bin"}],
    }


class Release:
    """The release `firedamp` in a namespace of its own. `results` is its volume, as the node sees it."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.namespace = f"pods-{secrets.token_hex(3)}"
        self.results = folder / "volume"
        self.lab_ip = service_ip()
        self.notes = ""

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options)

    def get(self, *arguments):
        return self.cluster.get("-n", self.namespace, *arguments)

    def install(self, **values):
        """Upgrades, if it is installed already."""
        values["lab"] = {"clusterIP": self.lab_ip} | values.get("lab", {})
        command = ["upgrade", "--install", "firedamp", CHART, "-n", self.namespace, "-f", "-"]
        self.notes = self.cluster.helm(*command, stdin=stand_in_for_the_image() | values).stdout.partition("NOTES:")[2]

    def uninstall(self):
        self.cluster.helm("uninstall", "firedamp", "-n", self.namespace)

    def pods(self, component):
        """`run`, `guardian`, `lab-prefill` and so on."""
        return self.get("pods", "-l", f"app.kubernetes.io/component={component}")["items"]

    def replicas(self, component):
        """How many a Deployment should have, and how many are Ready."""
        deployment = self.get(f"deployment/firedamp-{component}")
        return deployment["spec"]["replicas"], deployment["status"].get("readyReplicas", 0)

    def logs(self, component="run"):
        selector = f"app.kubernetes.io/component={component}"
        return self.kubectl("logs", "-l", selector, "--all-containers", "--tail=80", check=False).stdout

    def ending(self):
        """`Complete` or `Failed`, or None while the run's Job goes on."""
        (job,) = self.get("jobs", "-l", "app.kubernetes.io/component=run")["items"]
        conditions = {condition["type"] for condition in job["status"].get("conditions", [])}
        return next(iter(conditions & {"Complete", "Failed"}), None)

    def finish(self, within_s=240):
        try:
            return until(self.ending, within_s, "the Job")
        finally:
            print(self.logs())

    def summary(self):
        (path,) = self.results.glob("runs/*/summary.json")
        return json.loads(path.read_text())

    def follow_notes(self, folder):
        """Runs each command that the notes print, in a shell in `folder`. Returns what they printed."""
        commands = [line for line in self.notes.splitlines() if line.startswith("  kubectl ")]
        environment = {"PATH": f"{BIN}:{os.environ['PATH']}", "KUBECONFIG": str(self.cluster.kubeconfig)}
        folder.mkdir()
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", "\n".join(commands)],
            cwd=folder,
            env=environment | {"HOME": str(self.cluster.kubeconfig.parent)},
            capture_output=True,
            text=True,
            timeout=540,
        )
        assert commands and not done.returncode, done.stdout + done.stderr
        return done.stdout


def processes_of(pod):
    """The ids here of the processes in a pod's containers, which the test's own cluster started."""
    containers = [status["containerID"].rpartition("/")[2] for status in pod["status"]["containerStatuses"]]
    found = []
    for path in Path("/proc").glob("[0-9]*/cgroup"):
        with contextlib.suppress(OSError):
            if any(container in path.read_text() for container in containers):
                found.append(int(path.parent.name))
    return found


@contextlib.contextmanager
def released(folder):
    """A Release that is yet to be installed, with a volume for its claim. Its pods are gone afterwards."""
    release = Release(real_cluster(), folder)
    release.results.mkdir()
    os.chown(release.results, USER, USER)  # fsGroup doesn't apply to a hostPath
    volume = {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": release.namespace},
        "spec": {
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(release.results)},
            "claimRef": {"namespace": release.namespace, "name": "firedamp-results"},
        },
    }
    release.kubectl("create", "namespace", release.namespace)
    release.kubectl("create", "-f", "-", stdin=volume)
    try:
        yield release
    finally:
        print(release.kubectl("get", "pods").stdout)
        release.kubectl("delete", "cronjobs,jobs,deployments,statefulsets", "--all")
        release.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
        release.kubectl("delete", "namespace", release.namespace, "--wait=false")
