"""Defines `Host`, which decides where drivers and collectors run."""

from collections.abc import Callable
from dataclasses import dataclass

from firedamp.drive.collector import Collector
from firedamp.drive.driver import Driver


def _keep(_: object, *, silent: bool) -> None:
    """Discards nothing, since an object in this process can't be lost."""


@dataclass
class WorkerFactory:
    """Makes drivers and collectors: in this process, or as proxies for actors whose methods are awaited alike.

    A proxy's methods raise WorkerLost once its process has gone. `discard` then ends it for good; `silent=True` says
    that it stopped answering instead, so its machine is no place for a successor.
    """

    collector: Callable[..., Collector] = Collector
    driver: Callable[..., Driver] = Driver
    discard: Callable[..., None] = _keep
