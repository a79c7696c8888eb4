"""A real etcd and kube-apiserver on loopback. No controller or kubelet runs, so objects stay as a test leaves them."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import time
from pathlib import Path

from support.components import require

BIN = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "firedamp-ci/kubernetes/bin"


def program(name):
    return require((BIN / name).exists() and str(BIN / name), name)


def until(condition, within_s, what):
    give_up_at = time.monotonic() + within_s
    while not (found := condition()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


class Cluster:
    """An administrator's view of the cluster in a kubeconfig, whose context is `test`."""

    def __init__(self, kubeconfig):
        self.kubeconfig = Path(kubeconfig)

    def call(self, name, *arguments, stdin=None, check=True):
        home = self.kubeconfig.parent
        done = subprocess.run(
            [program(name), *map(str, arguments)],
            input=stdin if stdin is None or isinstance(stdin, str) else json.dumps(stdin),
            env=os.environ | {"KUBECONFIG": str(self.kubeconfig), "HOME": str(home)},
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def kubectl(self, *arguments, **options):
        return self.call("kubectl", *arguments, **options)

    def helm(self, *arguments, **options):
        return self.call("helm", *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "-o=json", *arguments).stdout)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def control_plane(folder):
    store, peers, api = (_free_port() for _ in range(3))
    token, key, url = secrets.token_hex(16), folder / "accounts.key", "http://127.0.0.1:{}".format
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": url(store),
        "advertise-client-urls": url(store),
        "listen-peer-urls": url(peers),
        "unsafe-no-fsync": "true",
    }
    apiserver = {
        "etcd-servers": url(store),
        "cert-dir": folder,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": api,
        "endpoint-reconciler-type": "none",  # it would refuse to advertise loopback
        "service-cluster-ip-range": "10.96.0.0/24",
        "watch-cache": "false",  # this etcd can't serve it
        "authorization-mode": "RBAC",
        "token-auth-file": folder / "tokens.csv",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-account-issuer": "https://kubernetes.default.svc",
        "disable-admission-plugins": "ServiceAccount",  # no controller makes a namespace's default one
    }
    cluster = Cluster(folder / "kubeconfig")
    server = {"server": f"https://127.0.0.1:{api}", "certificate-authority": str(folder / "apiserver.crt")}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    cluster.kubeconfig.write_text(json.dumps(kubeconfig))
    with contextlib.ExitStack() as stack:
        for name, flags in ("etcd", etcd), ("kube-apiserver", apiserver):
            command = [program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)
        until(lambda: not cluster.kubectl("get", "--raw=/readyz", check=False).returncode, 120, f"the API in {folder}")
        yield cluster
