"""The real sglang-router, in prefill/decode mode, before a lab's nodes."""

import contextlib
import importlib.util
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from urllib.parse import urlsplit

from ruamel.yaml import YAML
from support.components import require
from support.runs import wait_until, write_yaml


def _ready(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/readiness", timeout=1) as response:
        return response.status == 200


@contextlib.contextmanager
def sglang_router(engine, folder):
    """Yields its URL, and the lab's target file with that URL in it."""
    require(importlib.util.find_spec("sglang_router"), "sglang-router")
    target = YAML(typ="safe").load(engine.target)
    nodes = [node for node in target["nodes"] if node["role"] != "router"]
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, metrics_port = one.getsockname()[1], other.getsockname()[1]
    command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    for node in nodes:
        bootstrap = [str(urlsplit(node["url"]).port)] if node["role"] == "prefill" else []
        command += [f"--{node['role']}", node["url"], *bootstrap]
    command += [
        "--host=127.0.0.1",
        f"--port={port}",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={metrics_port}",
    ]
    command += ["--worker-startup-check-interval=1", "--health-check-interval-secs=1", "--cb-timeout-duration-secs=2"]
    url = f"http://127.0.0.1:{port}"
    with (folder / "router.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as router:
        try:
            wait_until(lambda: _ready(url))
            yield url, write_yaml(folder / "behind-router.yaml", **target | {"url": url, "nodes": nodes})
        finally:
            router.kill()
