"""How many drivers a run has unless it is told."""

MOST_DRIVERS = 1000
_MOST_A_MACHINE = 4


def drivers_for(cpus: float) -> int:
    """Returns how many drivers one machine gets, which leaves CPUs free so that their timing holds."""
    return max(1, min(_MOST_A_MACHINE, int(cpus) // 2))
