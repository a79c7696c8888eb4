"""The guardian: `python -m firedamp.chaos.guardian JOURNAL` outlives its run, and undoes what that run has left."""

import math
import os
import sys
import time
from pathlib import Path

import msgspec

from firedamp.chaos.healing import GuardianSetup, heal, registered
from firedamp.spec.errors import InputError
from firedamp.spec.plugin_loader import load_copies, load_plugins

_RETRY_AFTER_S = (5, 30, 120)


def _load(setup: GuardianSetup) -> None:
    """Imports all that an undo needs now, since the files may have been replaced by the time the run dies."""
    sys.path[:] = setup.import_path
    load_copies(setup.plugins)
    load_plugins()
    if missing := sorted(set(setup.registered) - set(registered())):
        raise InputError(f"it could not undo {missing[0]!r}, which no plug-in registers; move that into one")


def guard(journal: Path) -> None:
    """Replies to the run with its process id, or else with why it can't start. Then it waits to heal."""
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)  # whatever a plug-in prints is no part of the reply
        try:
            _load(msgspec.json.decode(sys.stdin.buffer.read(), type=GuardianSetup))
        except InputError as error:
            reply.write(str(error))
            return
        reply.write(str(os.getpid()))
    for pause_s in *_RETRY_AFTER_S, 0:
        if not any(step.failure for step in heal(journal, wait_s=math.inf)):
            return
        time.sleep(pause_s)


if __name__ == "__main__":
    guard(Path(sys.argv[1]))
