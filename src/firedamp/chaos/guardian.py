"""The guardian: `python -m firedamp.chaos.guardian JOURNAL` outlives its run, and undoes what that run has left."""

import math
import os
import sys
import time
from pathlib import Path

from firedamp.chaos.fault import FaultKind, kinds_of
from firedamp.chaos.healing import heal
from firedamp.chaos.nodes import backends

_RETRY_AFTER_S = (5, 30, 120)


def guard(journal: Path) -> None:
    kinds_of(FaultKind), backends()  # imported now, since our files may have been replaced by the time the run dies
    print(os.getpid(), flush=True)
    for pause_s in *_RETRY_AFTER_S, 0:
        if not any(step.failure for step in heal(journal, wait_s=math.inf)):
            return
        time.sleep(pause_s)


if __name__ == "__main__":
    guard(Path(sys.argv[1]))
