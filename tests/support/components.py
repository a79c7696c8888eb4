"""Skips a test whose real component or public data is missing. CI must never pass by skipping, so there it fails."""

import os
from pathlib import Path

import pytest

_SHARED = Path(__file__).parents[3] / "shared"


def require(found, name):
    """Returns `found` if it is true. Otherwise skips the test, or fails it in CI."""
    if found:
        return found
    message = f"{name} is not installed; .ci/setup installs it"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def shared_data(name):
    """Returns the path of a file of others' data in ../shared/data, which is not part of the project.

    Without the file the test is skipped. It fails only in CI that has ../shared, so that any clone can run CI.
    """
    if (path := _SHARED / "data" / name).is_file():
        return path
    message = f"../shared/data/{name} is missing"
    if os.environ.get("CI") and _SHARED.exists():
        pytest.fail(message, pytrace=False)
    pytest.skip(message)
