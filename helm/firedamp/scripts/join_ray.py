"""Makes this container a node of a Ray cluster, waits for the other nodes, and then becomes the command.

A Ray driver needs a raylet beside it, and Firedamp pins its collector to that node. Started here, the raylet's workers
see the results volume and the working folder just as the run does.

usage: join_ray.py HOST:PORT NODES COMMAND...
"""

import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import ray

WITHIN_S = 600
ATTEMPTS = 3


def wait_for(what: str, condition: Callable[[], bool]) -> None:
    print(f"Waiting for {what}.", file=sys.stderr)
    give_up_at = time.monotonic() + WITHIN_S
    while not condition():
        if time.monotonic() > give_up_at:
            print(f"Gave up waiting for {what}.", file=sys.stderr)
            sys.exit(2)  # 1 would read as a verdict
        time.sleep(1)


def listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=3).close()
    except OSError:
        return False
    return True


def main(address: str, nodes: str, *command: str) -> None:
    wait_for(f"Ray's head at {address}", lambda: listens(address))
    flags = {
        "address": address,
        "node-ip-address": os.environ["POD_IP"],
        "num-cpus": 1,
        "num-gpus": 0,
        "resources": '{"TPU": 0}',  # or Ray asks a metadata service
        "object-store-memory": 100 << 20,
    }
    start = ["ray", "start", *(f"--{flag}={value}" for flag, value in flags.items())]
    # On a busy machine a raylet may time out as it starts, and the Job has no second pod.
    if all(subprocess.run(start, stdout=sys.stderr).returncode for _ in range(ATTEMPTS)):
        sys.exit(2)
    with ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR):
        wait_for(f"{nodes} Ray nodes", lambda: sum(node["Alive"] for node in ray.nodes()) >= int(nodes))
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
