"""The scale of every histogram, stored or not. Step `n` holds the values up to 2 ** (n / 64), so each is about 1%."""

STEPS_PER_DOUBLING = 64
LEAST_VALUE = 1e-6  # which stands for any less
