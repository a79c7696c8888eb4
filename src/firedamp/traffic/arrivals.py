"""Works out when requests are due, by arithmetic, so that each worker can derive its own share of the plan."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from firedamp.spec.scenario import Phase
from firedamp.traffic.draws import draws


class Share(NamedTuple):
    worker: int = 0
    workers: int = 1


def schedule(phase: Phase, seed: int, share: Share) -> Iterator[tuple[int, float]]:
    """Yields each of an open loop's requests: its index in the phase, and when it is due.

    Arrivals are laid out at one a unit, evenly or as a Poisson process, and time is then stretched to the phase's rate.
    """
    start = phase.rate or 0.0
    climb = (phase.ramp_to - start) / phase.duration_s if phase.ramp_to is not None and phase.duration_s else 0.0
    expected = (start + climb * phase.duration_s / 2) * phase.duration_s if phase.duration_s else math.inf
    instants: Iterator[float] = itertools.count(0.0)
    if phase.arrivals == "poisson":
        instants = itertools.accumulate(-math.log(draw) for draw in draws(seed, "arrivals", phase.name))
    units = (instant * phase.burst for instant in instants for _ in range(phase.burst))
    for index, arrived in enumerate(itertools.islice(units, phase.requests)):
        if arrived >= expected - 1e-9:
            return
        if index % share.workers == share.worker:
            # The root of start·t + climb·t²/2 = arrived, in the form that also holds where climb is 0.
            yield index, arrived and 2 * arrived / (start + math.sqrt(max(0.0, start**2 + 2 * climb * arrived)))


def closed_loop(phase: Phase, share: Share) -> tuple[int, Iterator[int]]:
    """Returns how many of a closed loop's slots are this worker's, and the indices that those slots take."""
    concurrency = phase.concurrency or 0
    slots = range(share.worker, concurrency, share.workers)
    indices = (cycle * concurrency + slot for cycle in itertools.count() for slot in slots) if slots else iter(())
    return len(slots), itertools.takewhile(lambda index: index < (phase.requests or math.inf), indices)
