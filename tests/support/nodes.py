"""A Ray cluster whose nodes are namespaces on a bridge, each with its own network, processes, disk and clock.

The bridge's own address is for the target, which stays in reach of a node that is cut off from the others.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from support.components import require
from support.killing import Victim
from support.runs import wait_until

_RAY_NODE = Path(__file__).parents[2] / ".ci/ray_node.py"
_LINK = "fdnode"
_UNUSED_MAC = "02:00:00:00:00:01"
_BOOT = 'mount --bind "$1" "$2" && mount -t tmpfs none "$3" && mount -t tmpfs none /dev/shm && echo && exec sleep 3600'
_PLAIN_RAY = {"aiohttp_cors.py": "raise ModuleNotFoundError"}  # so Ray starts as if it had no extras
_DAY_S = 86_400


def _ip(*words):
    return subprocess.run(["ip", *map(str, words)], check=True, capture_output=True, text=True).stdout


def _is_isolated():
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        return False
    up = [link["ifname"] for link in json.loads(_ip("-json", "link", "show", "up")) if link]
    return all(name == "lo" or name.startswith(_LINK) for name in up)


class Node:
    def __init__(self, cluster, number, env):
        self._cluster, self.address = cluster, f"{cluster.subnet}.{number}"
        self.disk = cluster.root / "disks" / str(number)  # the node itself sees it at `cluster.disk`
        self.disk.mkdir(parents=True)
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}")
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self._env |= cluster.env | env
        spaces = "--net", "--mount", "--pid", "--mount-proc", "--time", f"--monotonic={number * _DAY_S}"
        self._unshare = subprocess.Popen(
            ["unshare", *spaces, "--kill-child", "sh", "-c", _BOOT, "sh", self.disk, cluster.disk, self.disk.parent],
            stdout=subprocess.PIPE,
        )
        with self._unshare.stdout as ready:
            assert ready.readline(), "the node did not boot"
        (self._init,) = psutil.Process(self._unshare.pid).children()
        link = f"{cluster.bridge}{number}"
        _ip("link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", self._init.pid)
        _ip("link", "set", link, "master", cluster.bridge, "up")
        self.do("sh", "-c", f"ip link set lo up && ip addr add {self.address}/24 dev eth0 && ip link set eth0 up")

    def start(self, *command, env=None, **streams):
        enter = "nsenter", f"--target={self._init.pid}", "--net", "--mount", "--pid", "--time"
        words = [*enter, "env", f"--chdir={self._cluster.disk}", *map(str, command)]
        return subprocess.Popen(words, env=self._env | (env or {}), stdin=subprocess.DEVNULL, text=True, **streams)

    def do(self, *command):
        with tempfile.TemporaryFile("w+") as output:  # not a pipe, which Ray's daemons would hold open
            status = self.start(*command, stdout=output, stderr=output).wait(180)
            output.seek(0)
            text = output.read()
        assert status == 0, text
        return text

    def start_ray(self, cpus, *flags):
        modest = "--num-gpus=0", '--resources={"TPU": 0}', f"--object-store-memory={100 << 20}"
        self.do(sys.executable, _RAY_NODE, self.address, f"--num-cpus={cpus}", *modest, *flags)

    def processes(self):
        own, found = Path(f"/proc/{self._init.pid}/ns/pid").readlink(), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                found += [process] if Path(f"/proc/{process.pid}/ns/pid").readlink() == own else []
        return found

    def actors(self, kind):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] if "".join(process.cmdline()).startswith(f"ray::{kind}") else []
        return found

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()
        self._unshare.wait()

    @property
    def is_alive(self):
        return self._unshare.poll() is None


class Cluster:
    def __init__(self, root, jobs):
        self._jobs = jobs
        self.root, self.disk, self.nodes = root, root / "d", []
        self.disk.mkdir()
        self.bridge = f"{_LINK}{secrets.token_hex(3)}"
        self.subnet = f"10.{100 + secrets.randbelow(100)}.{secrets.randbelow(256)}"
        self.host = f"{self.subnet}.254"
        self.env = {
            "HOME": str(self.disk),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_raylet_start_wait_time_s": "90",
        }

    @property
    def head(self):
        return self.nodes[0]

    @property
    def address(self):
        return f"{self.head.address}:6379"

    def add(self, cpus=1, env=None, files=None):
        """Adds a node, of which the first is the head. `files` come first on its Python path."""
        path = os.pathsep.join(filter(None, (f"{self.disk}/site", os.environ.get("PYTHONPATH"))))
        self.nodes.append(node := Node(self, len(self.nodes) + 1, {"PYTHONPATH": path} | (env or {})))
        for name, text in ((files or {}) | ({} if self._jobs else _PLAIN_RAY)).items():
            (node.disk / "site" / name).parent.mkdir(parents=True, exist_ok=True)
            (node.disk / "site" / name).write_text(text)
        if node is self.head:
            node.start_ray(cpus, "--head", f"--temp-dir={self.disk}/r", f"--include-dashboard={self._jobs}")
        else:
            node.start_ray(cpus, f"--address={self.address}")
        return node

    @contextlib.contextmanager
    def partitioned(self, node):
        """Drops packets between a node and the others, in both directions."""
        others = [other for other in self.nodes if other is not node and other.is_alive]
        pairs = [*((node, other) for other in others), *((other, node) for other in others)]
        for source, peer in pairs:
            source.do("ip", "neigh", "replace", peer.address, "lladdr", _UNUSED_MAC, "dev", "eth0", "nud", "permanent")
        yield
        for source, peer in pairs:
            if source.is_alive:
                source.do("ip", "neigh", "del", peer.address, "dev", "eth0")

    @contextlib.contextmanager
    def run(self, name, *arguments, env=None):
        """Starts `firedamp run` on the head, into a folder of this name."""
        log = self.root / f"{name}.log"
        words = "-m", "firedamp", "run", *arguments, f"--ray={self.address}", f"--out={name}", "--yes"
        with log.open("w") as output:
            child = self.head.start(sys.executable, *words, env=env, stdout=output, stderr=output)
        wait_until(lambda: psutil.Process(child.pid).children())
        (process,) = psutil.Process(child.pid).children()
        run = Victim(child, self.head.disk / name, log)
        run.process = process
        try:
            yield run
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            child.wait()
            print(run.shown)


@contextlib.contextmanager
def ray_cluster(jobs=False):
    """Makes a cluster with no nodes yet. With `jobs`, they have `ray[default]`."""
    require(_is_isolated(), "a network namespace with no route out, as root,")
    # Under /tmp, since the paths of Ray's sockets must stay short.
    with tempfile.TemporaryDirectory(prefix="fd", dir="/tmp") as root:
        cluster = Cluster(Path(root), jobs)
        # With an address of its own, or it would take another whenever a node leaves.
        _ip("link", "add", cluster.bridge, "address", "02:00:00:00:00:02", "type", "bridge")
        try:
            _ip("addr", "add", f"{cluster.host}/24", "dev", cluster.bridge)
            _ip("link", "set", cluster.bridge, "up")
            yield cluster
        finally:
            for node in cluster.nodes:
                node.kill()
            _ip("link", "del", cluster.bridge)
