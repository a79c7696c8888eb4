"""Shares this process's limit on open files between its requests and its own files.

The limit is the process's, so the counts here are too: with `--ray off`, all drivers and the collector share them.
"""

import contextlib
import resource
import sys

import psutil

_OWN_FILES = 64  # that may yet be opened: segments, the journal, metrics, the pipes of commands
_FILES_PER_NODE = 4  # two clients, each with a socket and its poller
_MOST_ON_MACOS = (1 << 20, 24_576, 10_240)  # it refuses its own "unlimited", and each release has its own ceiling


class Quota:
    """Counts who holds one of so many descriptors."""

    def __init__(self) -> None:
        self.size = sys.maxsize
        self.holders: set[object] = set()

    def take(self, holder: object) -> bool:
        if len(self.holders) >= self.size:
            return False
        self.holders.add(holder)
        return True

    def release(self, holder: object) -> None:
        self.holders.discard(holder)


SOCKETS = Quota()  # one for each request in flight


def limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def raise_limit() -> int:
    """Raises the limit as far as this process may, and returns it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, *(most for most in _MOST_ON_MACOS if most > limit())):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            break
    return limit()


def _own_files(nodes: int) -> int:
    """Counts the files that are not for requests: open now, yet to come, and those for each node."""
    return max(0, psutil.Process().num_fds() - len(SOCKETS.holders)) + _OWN_FILES + _FILES_PER_NODE * nodes


def most_sockets(files: int, nodes: int) -> int:
    """Returns how many requests can be in flight under a limit of so many files, for a target of so many nodes."""
    return files - _own_files(nodes)


def files_for(sockets: int, nodes: int) -> int:
    """Returns a limit on open files under which so many requests can be in flight."""
    return sockets + _own_files(nodes)


def set_quotas(nodes: int) -> None:
    SOCKETS.size = max(1, most_sockets(raise_limit(), nodes))
