"""Starts a lab's nodes, says when they serve, and stops them. It restarts none: that is the tester's job."""

import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from firedamp.lab.addresses import HOST, reserve
from firedamp.lab.keyring import siblings
from firedamp.lab.processes import alive, find_parent, signal_nodes, try_lock
from firedamp.lab.settings import LabError, LabStartError, Layout, Node, Role, Settings, write_private
from firedamp.lab.target import write_target

_START_WITHIN_S = 60.0
_POLL_S = 0.05


def run(settings: Settings, *, folder: Path | None, parent_pid: int | None, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM, SIGINT or the parent's end. Once up, announce the URL and then the target file's path."""
    with ExitStack() as stack:
        wanted = _until_stopped(parent_pid, stack)
        try:
            layout = _prepare(settings, folder, stack)
        except OSError as error:
            is_users = folder is not None or (settings.ledger is not None and error.filename == settings.ledger)
            raise (LabError if is_users else LabStartError)(
                f"cannot write {error.filename}: {error.strerror}"
            ) from None
        children: dict[str, subprocess.Popen[bytes]] = {}
        stack.callback(_stop, layout, children)
        for node in layout.nodes:
            # In a group of its own a node is spared the terminal's Ctrl-C.
            children[node.name] = subprocess.Popen(
                layout.start_command(node), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, process_group=0
            )
        if not _wait_until_serving(layout, children, wanted):
            return
        target_file = Path(layout.folder, "target.yaml")
        write_target(layout, target_file)
        stack.callback(target_file.unlink, missing_ok=True)
        announce(layout.router.url)
        announce(str(target_file))
        while wanted():
            # Reap the killed, or their ids would still seem to be in use.
            for child in children.values():
                child.poll()
            time.sleep(_POLL_S)


def _until_stopped(parent_pid: int | None, stack: ExitStack) -> Callable[[], bool]:
    parent = find_parent(parent_pid)
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        previous = signal.signal(number, lambda number, _: received.append(number))
        stack.callback(signal.signal, number, previous)
    return lambda: not received and (parent is None or alive(parent))


def _prepare(settings: Settings, folder: Path | None, stack: ExitStack) -> Layout:
    router = Node("router", "router", _reserve(settings.port, stack), 0)
    counts: dict[Role, int] = {"prefill": settings.prefill_nodes, "decode": settings.decode_nodes}
    engines = [
        Node(f"{role}-{index}", role, _reserve(0, stack), settings.pool_pages(role, index))
        for role, count in counts.items()
        for index in range(count)
    ]
    layout = Layout(
        settings=settings,
        nodes=[*engines, router],
        folder=str(_claim(folder, stack)),
        temporary=folder is None,
        supervisor_pid=os.getpid(),
    )
    # Left by an earlier lab, these would pass for this one's.
    for leftover in (Path(layout.folder, "target.yaml"), *map(layout.pid_file, layout.nodes)):
        leftover.unlink(missing_ok=True)
    for key_file in layout.key_files:
        for leftover in siblings(key_file):
            leftover.unlink(missing_ok=True)
        write_private(key_file, f"sk-lab-{secrets.token_hex(16)}\n")
    if settings.ledger is not None:
        Path(settings.ledger).open("a").close()
    layout.save()
    return layout


def _claim(folder: Path | None, stack: ExitStack) -> Path:
    if folder is None:
        temporary = tempfile.TemporaryDirectory(prefix="firedamp-lab-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(temporary))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = try_lock(folder / "lab.lock")
    if lock is None:
        raise LabError(f"another lab is running in {folder}")
    stack.enter_context(lock)
    return folder.absolute()


def _reserve(port: int, stack: ExitStack) -> int:
    try:
        return reserve(HOST, port, stack)
    except OSError as error:
        if not port:
            raise LabStartError(f"cannot listen on any port of {HOST}: {error.strerror}") from None
        raise LabError(f"cannot listen on port {port}: {error.strerror}; --port 0 picks a free one") from None


def _wait_until_serving(
    layout: Layout, children: dict[str, subprocess.Popen[bytes]], wanted: Callable[[], bool]
) -> bool:
    deadline_s = time.monotonic() + _START_WITHIN_S
    while wanted():
        if _all_serving(layout.router):
            return True
        for name, child in children.items():
            if child.poll() is not None:
                raise LabStartError(f"{name} exited with status {child.returncode} while starting")
        if time.monotonic() > deadline_s:
            raise LabStartError(
                f"the nodes did not start within {_START_WITHIN_S:g} s; try again with less load on this machine"
            )
        time.sleep(_POLL_S)
    return False


def _all_serving(router: Node) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, router.port, timeout=1)) as connection:
        connection.request("GET", "/readiness")
        response = connection.getresponse()
        census = json.load(response)
        return response.status == 200 and bool(census["healthy_workers"] == census["total_workers"])
    return False


def _stop(layout: Layout, children: dict[str, subprocess.Popen[bytes]]) -> None:
    """SIGKILL, since a node has nothing to save, and it is the one signal that a frozen node obeys."""
    for child in children.values():
        child.kill()
    for child in children.values():
        child.wait()
    restarted = signal_nodes(layout, signal.SIGKILL)
    while any(map(alive, restarted)):
        time.sleep(_POLL_S)
