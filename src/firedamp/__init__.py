"""Firedamp: a load and chaos tester that asks whether each answer should have come at all."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firedamp.api import capacity, check, compare, hunt, locust, plan, rejudge, run, shrink, watch
    from firedamp.commands.capacity.command import CapacityResult
    from firedamp.commands.conclusion import Result
    from firedamp.record.capacity import Capacity
    from firedamp.record.comparison import Comparison
    from firedamp.record.summary import Summary
    from firedamp.spec.errors import InputError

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
    "hunt",
    "locust",
    "plan",
    "rejudge",
    "run",
    "shrink",
    "watch",
]


def __getattr__(name: str) -> Any:
    """Loads the API on first use, so that `--help` and the lab's processes don't wait for Arrow."""
    if name not in __all__:
        raise AttributeError(f"module 'firedamp' has no attribute {name!r}")
    return getattr(importlib.import_module("firedamp.api"), name)
