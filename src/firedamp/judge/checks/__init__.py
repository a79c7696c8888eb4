"""The built-in checks, one file each. A file here is found by itself: nothing lists it."""

from firedamp.judge.check import CHECKS

len(CHECKS)  # loads them all now, so that none is half imported when another registers
