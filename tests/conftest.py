from pathlib import Path

import pytest
from support.kubernetes import control_plane

QUICK_FOLDERS = [Path(__file__).parent / name for name in ("unit", "wire", "lab")]


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    """Marks the tests in the quick folders as quick, but for those that are slow or need Ray or a real component."""
    for item in items:
        is_heavy = any(map(item.get_closest_marker, ("slow", "ray", "real")))
        if not is_heavy and any(map(item.path.is_relative_to, QUICK_FOLDERS)):
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def _state_of_its_own(tmp_path_factory, monkeypatch):
    """Gives each test its own state folder, so that `firedamp heal` never finds another's runs, or the user's."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A Kubernetes control plane. Tests share it, so each works in a namespace of its own."""
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started
