"""The scale of every histogram, stored or not. Step `n` holds the values up to 2 ** (n / 64), so each is about 1%."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

STEPS_PER_DOUBLING = 64
LEAST_VALUE = 1e-6  # which stands for any less


def step_of(values: ArrayLike) -> NDArray[np.int64]:
    return np.asarray(np.ceil(np.log2(np.maximum(values, LEAST_VALUE)) * STEPS_PER_DOUBLING - 1e-9), np.int64)
