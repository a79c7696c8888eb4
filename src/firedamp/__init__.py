"""Firedamp: a load and chaos tester that asks whether each answer should have come at all."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firedamp.api import (
        Capacity,
        CapacityResult,
        Comparison,
        InputError,
        Result,
        Summary,
        capacity,
        check,
        compare,
        locust,
        plan,
        rejudge,
        run,
        watch,
    )

__all__ = [
    "Capacity",
    "CapacityResult",
    "Comparison",
    "InputError",
    "Result",
    "Summary",
    "capacity",
    "check",
    "compare",
    "locust",
    "plan",
    "rejudge",
    "run",
    "watch",
]


def __getattr__(name: str) -> Any:
    """Loads the API on first use, so that `--help` and the lab's processes don't wait for Arrow."""
    if name not in __all__:
        raise AttributeError(f"module 'firedamp' has no attribute {name!r}")
    return getattr(importlib.import_module("firedamp.api"), name)
