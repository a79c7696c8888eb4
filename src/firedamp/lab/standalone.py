"""One node with no supervisor and no state folder, as in a pod: `firedamp lab --role`."""

import errno
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil
import uvloop

from firedamp.lab.addresses import reserve
from firedamp.lab.membership import Membership
from firedamp.lab.node import engine_for
from firedamp.lab.processes import alive, find_parent
from firedamp.lab.registry import Registry
from firedamp.lab.router import Router
from firedamp.lab.settings import LabError, Node, Settings, Setup


def run(settings: Settings, *, parent_pid: int | None, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM has drained the node, or until SIGINT or the parent's end. Announce the URL once up."""
    assert settings.role is not None
    if parent := find_parent(parent_pid):
        threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    with ExitStack() as stack:
        # Process 1 ignores a signal for which it has no handler, and the server's own comes only once it listens.
        # SystemExit won't do: raised in a transport's callback, it ends only that connection.
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: os._exit(0)))
        _touch_ledger(settings)
        name = f"{settings.role}-{secrets.token_hex(4)}"
        node = Node(name, settings.role, _port(settings, stack), settings.pool_pages(settings.role, 0), settings.host)
        time.sleep(settings.start_delay_s)
        uvloop.run(_serve(Setup(settings=settings, nodes=[node]), node, lambda: announce(node.url)))


def _follow(parent: psutil.Process) -> None:
    while alive(parent):
        time.sleep(0.25)
    os._exit(0)


def _touch_ledger(settings: Settings) -> None:
    if settings.ledger is not None:
        try:
            Path(settings.ledger).open("a").close()
        except OSError as error:
            raise LabError(f"cannot write {error.filename}: {error.strerror}") from None


def _port(settings: Settings, stack: ExitStack) -> int:
    try:
        return reserve(settings.host, settings.port, stack)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise LabError(f"--host {settings.host} is not an address of this machine") from None
        raise LabError(f"cannot listen on port {settings.port} of {settings.host}: {error.strerror}") from None


async def _serve(setup: Setup, node: Node, listening: Callable[[], None]) -> None:
    if setup.settings.router_url is None:
        router = Router(setup, node)
        await router.serve(Registry(node, router.fleet, router.session).install, listening)
    else:
        await engine_for(setup, node).serve(Membership(node, setup.settings.router_url).install, listening)
