"""Keeps a check that crashes from costing the others their results."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def guarded(name: str, crashed: set[str]) -> Iterator[None]:
    """Notes an exception in `crashed`, which makes the run inconclusive unless it has failed."""
    try:
        yield
    except Exception as error:
        crashed.add(f"{name} ({type(error).__name__}: {error})")
