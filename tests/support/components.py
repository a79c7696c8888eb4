"""Real components are optional on a laptop, but CI must never pass by skipping them."""

import os

import pytest


def require(found, name):
    """Returns `found` if it is true. Otherwise skips the test, or fails it in CI."""
    if found:
        return found
    message = f"{name} is not installed; .ci/setup installs it"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)
