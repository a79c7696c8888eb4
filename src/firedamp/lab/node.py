"""One node, in the foreground: `python -m firedamp.lab.node FOLDER NAME`."""

import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING

import psutil
import uvloop

from firedamp.lab.processes import alive, signal_nodes, try_lock
from firedamp.lab.settings import Layout, Node, Setup, write_private

if TYPE_CHECKING:
    from firedamp.lab.engine import Engine

_WAIT_FOR_PREDECESSOR_S = 5.0


def main(folder: Path, name: str) -> None:
    try:
        layout = Layout.load(folder)
        supervisor = psutil.Process(layout.supervisor_pid)
    except (FileNotFoundError, psutil.NoSuchProcess):
        sys.exit(f"no lab is running in {folder}")
    node = next((node for node in layout.nodes if node.name == name), None)
    if node is None:
        sys.exit(f"the lab in {folder} has no node {name!r}")
    threading.Thread(target=_follow, args=(supervisor, layout), daemon=True).start()
    with _sole_instance(folder, name):
        # The supervisor clears the pid files before the first start. Whose id is there now says nothing.
        restarted = layout.pid_file(node).exists()
        write_private(layout.pid_file(node), f"{os.getpid()}\n")
        if restarted:
            time.sleep(layout.settings.start_delay_s)
        uvloop.run(_serve(layout, node))


def _sole_instance(folder: Path, name: str) -> IO[str]:
    """A second copy must not overwrite the pid file of one that is serving."""
    deadline_s = time.monotonic() + _WAIT_FOR_PREDECESSOR_S
    while (lock := try_lock(folder / f"{name}.lock")) is None:
        if time.monotonic() > deadline_s:
            sys.exit(f"{name} is already running")
        time.sleep(0.05)
    return lock


def _follow(supervisor: psutil.Process, layout: Layout) -> None:
    while alive(supervisor):
        time.sleep(0.25)
    # A frozen node cannot notice by itself.
    signal_nodes(layout, signal.SIGCONT)
    if layout.temporary:
        shutil.rmtree(layout.folder, ignore_errors=True)
    os._exit(0)


async def _serve(layout: Layout, node: Node) -> None:
    # Imported late, so that the pid file appears at once and the router never loads NumPy.
    if node.role == "router":
        from firedamp.lab.router import Router

        await Router(layout, node).serve()
    else:
        await engine_for(layout, node).serve()


def engine_for(setup: Setup, node: Node) -> "Engine":
    # The lab does no linear algebra, and starting NumPy's thread pool for it is a good part of a node's start.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if node.role == "prefill":
        from firedamp.lab.prefill import Prefill

        return Prefill(setup, node)
    from firedamp.lab.decode import Decode

    return Decode(setup, node)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2])
