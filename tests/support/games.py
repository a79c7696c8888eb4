"""A short game day against a mock, in the current folder. Its node is down while the file `down` exists."""

from pathlib import Path

from support.mock import says, workload
from support.runs import wait_until, write_yaml

DOWN = Path("down")


def leaky(mocks):
    """A script for the last of these mocks: its first answer to the workload holds another request's code."""
    return workload(lambda request: says(mocks[-1].requests[0].code) if request is mocks[-1].workload[0] else None)


def game_day(mock, out, duration="4s", lasts="100s"):
    """The command's arguments."""
    commands = {"kill": {"inject": "touch down", "undo": "rm down", "verify": "test ! -e down"}}
    nodes = [{"name": "victim", "role": "engine", "commands": commands}, {"name": "spare", "role": "engine"}]
    write_yaml(Path("target.yaml"), url=mock.url, nodes=nodes, recover_within="5s")
    write_yaml(Path("plan.yaml"), faults=[{"kind": "kill", "role": "engine", "at": "1s", "for": lasts}])
    phases = [{"name": "load", "duration": duration, "concurrency": 2}]
    write_yaml(Path("scenario.yaml"), prompt_tokens=400, phases=phases)
    return "run", "scenario.yaml", "--target=target.yaml", "--chaos=plan.yaml", "--no-floor", "--yes", f"--out={out}"


def until_shown(log, words):
    wait_until(lambda: words in log.read_text())
