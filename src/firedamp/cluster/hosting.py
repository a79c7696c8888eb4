"""Chooses where drivers and the collector run: `off`, `local` or a cluster's address. Ray is imported only if used."""

from __future__ import annotations

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from firedamp.cluster.embedded import embedded_ray, environment
from firedamp.cluster.sizing import MOST_DRIVERS, drivers_for
from firedamp.drive.supervisor import WorkerFactory
from firedamp.spec.errors import InputError, StartError
from firedamp.spec.keys import Keys
from firedamp.spec.target import Target

if TYPE_CHECKING:
    from firedamp.cluster.nodes import Nodes

_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # `ray job submit` sets it for its command, beside RAY_ADDRESS


def check_reachable(where: str) -> None:
    """Raises InputError if nothing answers at a cluster's address, which Ray would retry for minutes."""
    if where in ("off", "local", "auto"):
        return
    try:
        parts = urlsplit(f"//{where}")
        if not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=3).close()
    except ValueError:
        raise InputError(f"--ray {where}: give local, off, auto or a cluster's HOST:PORT") from None
    except OSError as error:
        raise InputError(f"--ray {where}: no Ray cluster answers there: {error}") from None


@contextmanager
def joined(where: str, target: Target, keys: Keys, say: Callable[[str], None]) -> Iterator[Nodes | None]:
    """Joins an existing cluster and checks its nodes, if `where` means one."""
    if not is_cluster(where):
        yield None
        return
    if keys.redactor.holds_key(os.environ.get(_JOB, "")):
        say("Warning: a key is in this Ray job's runtime environment or metadata, which Ray stores. Use a key file.")
    with _on_ray(where, 1):
        from firedamp.cluster.nodes import Nodes

        nodes = Nodes(say, only_here=target.is_on_loopback)
        nodes.check()
        yield nodes


def is_cluster(where: str) -> bool:
    """Whether drivers run on a Ray that this run does not start."""
    return where != "off" and (_resolved(where) != "local" or _is_connected())


def default_workers(where: str, nodes: Nodes | None = None) -> int:
    if where == "off":
        return 1
    return min(MOST_DRIVERS, nodes.default_workers()) if nodes else drivers_for(os.cpu_count() or 1)


@contextmanager
def hosting(where: str, workers: int, nodes: Nodes | None = None) -> Iterator[WorkerFactory]:
    """Yields what makes the workers. `nodes` are those of `joined`; without them, all runs on this node."""
    if where == "off":
        yield WorkerFactory()
        return
    with _on_ray(where, workers):
        from firedamp.cluster.actors import ActorHost
        from firedamp.cluster.nodes import Nodes

        with closing(ActorHost(nodes or Nodes(only_here=True))) as actors:
            yield WorkerFactory(actors.collector, actors.driver, actors.discard)


def _resolved(where: str) -> str:
    return os.environ.get("RAY_ADDRESS", "auto") if where == "local" and _JOB in os.environ else where


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def _on_ray(where: str, workers: int) -> Iterator[None]:
    """Starts or joins Ray. A connection that this process has already is used, and left open."""
    where = _resolved(where)
    with ExitStack() as stack:
        if not _is_connected():
            # The second setting keeps `uv run` from building another environment for the actors.
            stack.enter_context(environment(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0"))
            try:
                stack.enter_context(embedded_ray(workers + 1) if where == "local" else _connected(where))
            except Exception as error:
                raise StartError(f"--ray {where}: Ray did not start ({error}); --ray off runs without it") from None
        yield


def _connected(address: str) -> Any:
    """Returns Ray's own context manager, which disconnects."""
    import ray

    return ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
