"""Wilson's 95% interval for a rate, which stays sound for few trials and for rates near 0 or 1."""

import math

_Z = 1.959964


def wilson(hits: int, trials: int) -> tuple[float, float]:
    if not trials:
        return 0.0, 1.0
    middle, half = hits + _Z**2 / 2, _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4)
    return max(0.0, (middle - half) / (trials + _Z**2)), min(1.0, (middle + half) / (trials + _Z**2))
