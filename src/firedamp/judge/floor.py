"""The latency floor: the time under which no honest first token can come.

A first token takes a fixed overhead plus prefill. Prefill's cost for each token is interpolated between the calibrated
lengths, which is exact for a time that is linear or quadratic in length, and is held flat beyond them, so the floor
grows at most linearly there. The floor is half of the time that results.
"""

import numpy as np
from numpy.typing import ArrayLike

from firedamp.judge.columns import Columns, Floats, Mask
from firedamp.record.manifest import Calibration, Manifest

MARGIN = 0.5
# Under these, a skipped prefill can't be told from a quiet network.
MIN_PREFILL_S = 0.05
MIN_PREFILL_TO_OVERHEAD = 2


def floor_s(manifest: Manifest, new_tokens: ArrayLike) -> Floats:
    """NaN where the floor doesn't apply."""
    tokens: Floats = np.asarray(new_tokens, float)
    if manifest.floor == "stated" and manifest.target.floor_tokens_per_s:
        return tokens / manifest.target.floor_tokens_per_s
    return _calibrated_floor_s(manifest.calibration, tokens)


def _calibrated_floor_s(calibration: Calibration, tokens: Floats) -> Floats:
    if not succeeded(calibration):
        return np.full(tokens.shape, np.nan)
    lengths, fastest_s = np.array(sorted(calibration.fastest_s.items())).T
    overhead_s = calibration.overhead_s
    prefill_s = tokens * np.interp(tokens, lengths, np.maximum(fastest_s - overhead_s, 0) / lengths)
    applies = prefill_s >= max(MIN_PREFILL_S, MIN_PREFILL_TO_OVERHEAD * overhead_s)
    return np.where(applies, MARGIN * (overhead_s + prefill_s), np.nan)


def succeeded(calibration: Calibration) -> bool:
    """It takes two lengths to tell prefill from overhead."""
    return len(calibration.fastest_s) >= 2


def _proven(judged: Columns) -> Mask:
    return judged.among("outcome", "useful") & judged.has("first_token_s")


def calibrate(judged: Columns, earlier: Calibration) -> Calibration:
    """From calibration rows. An earlier calibration's times stand where they were faster."""
    fastest_s = dict(earlier.fastest_s)
    proven = _proven(judged)
    for tokens, seconds in zip(judged["new_tokens"][proven], judged["first_token_s"][proven], strict=True):
        fastest_s[int(tokens)] = min(float(seconds), fastest_s.get(tokens, np.inf))
    if len(fastest_s) < 2:
        return Calibration(fastest_s)
    (short, short_s), *_, (long, long_s) = sorted(fastest_s.items())
    overhead_s = short_s - short * (long_s - short_s) / (long - short)
    return Calibration(fastest_s, min(max(overhead_s, 0.0), min(fastest_s.values())))


def lowered(calibration: Calibration, judged: Columns) -> Calibration:
    """A proven answer under the floor shows a faster node: the lengths on either side of it speed up as much."""
    under = _proven(judged) & judged.rows_with("findings", "too_fast") & ~judged["node_fault"]
    for tokens, seconds in zip(judged["new_tokens"][under], judged["first_token_s"][under], strict=True):
        current_s = float(_calibrated_floor_s(calibration, np.asarray(tokens, float)))
        if seconds < current_s:
            lengths = sorted(calibration.fastest_s)
            above = int(np.searchsorted(lengths, tokens))
            speed_up = float(seconds) / (current_s / MARGIN)
            faster = {
                length: calibration.fastest_s[length] * speed_up for length in lengths[max(above - 1, 0) : above + 1]
            }
            calibration = Calibration(calibration.fastest_s | faster, calibration.overhead_s)
    return calibration
