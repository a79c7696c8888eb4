"""Chooses where drivers and the collector run: `off`, `local` or a cluster's address. Ray is imported only if used."""

import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from firedamp.cluster.embedded import embedded_ray, environment
from firedamp.drive.hosts import Host
from firedamp.spec.errors import InputError


def check_reachable(where: str) -> None:
    """Ray retries a wrong address for minutes, so it is tried here first."""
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
def hosting(where: str, workers: int) -> Iterator[Host]:
    """Where this process is connected to Ray already, that connection is used and left open."""
    if where == "off":
        yield Host()
        return
    with ExitStack() as stack:
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            # The second setting keeps `uv run` from building another environment for the actors.
            stack.enter_context(environment(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0"))
            try:
                stack.enter_context(embedded_ray(workers + 1) if where == "local" else _connected(where))
            except Exception as error:
                raise InputError(f"--ray {where}: Ray did not start ({error}); --ray off runs without it") from None
        from firedamp.cluster.actors import actor_host

        yield stack.enter_context(actor_host())


@contextmanager
def _connected(address: str) -> Iterator[None]:
    import ray

    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()
