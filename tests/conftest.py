import pytest
from support.kubernetes import control_plane


@pytest.fixture(autouse=True)
def _state_of_its_own(tmp_path_factory, monkeypatch):
    """`firedamp heal` must never find the runs of another test, or of the user."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Tests share it, so each works in a namespace of its own."""
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started
