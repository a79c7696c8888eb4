"""A kind of fault that the process back end doesn't know does nothing to the node."""

import socket
import subprocess

import psutil
import pytest

from firedamp.chaos import nodes
from firedamp.chaos.backends import process
from firedamp.record.journal import Undo
from firedamp.spec.target import Process


@pytest.mark.parametrize("kind", ["scale-down", "Pause"])
def test_an_unknown_kind_neither_signals_nor_starts_anything(tmp_path, kind):
    with subprocess.Popen(["sleep", "60"]) as node:
        try:
            described = Process(str(tmp_path / "pid"), ["true"])
            members = [process.identify(psutil.Process(node.pid))]
            undo = Undo("node", kind, socket.gethostname(), str(tmp_path), described, members)
            failures = nodes.inject(undo, lambda _: None), nodes.restore(undo, run_is_over=True)
            assert node.poll() is None
        finally:
            node.kill()
    assert all(f"{kind!r} is not a fault" in failure for failure in failures)
    assert not (tmp_path / "pid").exists()
    assert "firedamp heal" in nodes.with_advice("", undo)
