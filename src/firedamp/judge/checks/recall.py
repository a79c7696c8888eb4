"""`recall_lost`: own codes or needles come back at least 10 points less often than when calm, or earlier.

Corrupt state gives garbage more often than a legible leak, but models miss things too, so a group of answers is
compared with a calm baseline that is itself a sample. `stats/contrast.py` has the test.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from firedamp.judge.check import Check, Result, Run, register_check
from firedamp.judge.stats.breakdown import surprise
from firedamp.judge.stats.buckets import band_name
from firedamp.judge.stats.contrast import Sample, log_evidence
from firedamp.judge.totals import AFTER_RECOVERY, BEFORE_FAULTS, Totals
from firedamp.record.summary import Finding

DROP = 0.10
_EPOCHS = 16  # in which the number of stretches doubles, each with its own share of the budget
_CANDIDATES = 8
_RECENT_ANSWERS = 30
_STANDING_FALSE_ALARMS = 1e-6  # for each window, since a standing probe looks at one after another for ever
FALSE_ALARMS = 1e-3  # for a whole run, shared among its comparisons


def _comparisons(totals: Totals) -> Iterator[tuple[str, str, Sequence[int | str], Sequence[int | str]]]:
    """The mark, the words for a group, what the group is made of, and its baseline."""
    for mark in sorted({mark for mark, _, _ in totals.recall}):
        groups = {group for name, group, _ in totals.recall if name == mark}
        bands = sorted(group for group in groups if isinstance(group, int))
        for at, band in enumerate(bands[1:], 1):
            yield mark, f"at {band_name(band)} tokens", [band], bands[:at]
        kinds: dict[str, list[int | str]] = {}
        for name in sorted(group for group in groups if isinstance(group, str) and group != BEFORE_FAULTS):
            kinds[name] = [name]
            # A fault that strikes often and briefly has too few answers each time, so its kind is pooled too.
            kinds.setdefault(name.rpartition("-")[0], []).append(name)
        for name, members in kinds.items():
            if len(members) > 1 or members == [name]:
                # Damage that lasts spoils the calm after it, so the calm before any fault is a baseline of its own.
                after = name.startswith(AFTER_RECOVERY)
                for baseline in [[BEFORE_FAULTS]] if after else [bands, [BEFORE_FAULTS]]:
                    yield mark, f"{'after' if after else 'under'} {name}", members, baseline  # type: ignore[misc]


def _lost_over_time(totals: Totals, false_alarms: float) -> tuple[str, int] | None:
    """Compares stretches of calm time with all before them. Returns the clearest loss in words, and its misses."""
    slices = totals.recall_by_time
    if not slices.table[:, 0].any():
        return None
    stretches = slices.stretches()
    before = (slices.table.cumsum(axis=0) - slices.table)[stretches.first]
    (missed, asked), (missed_before, asked_before) = stretches.sums.T, before.T
    # The exact test is slow, so only the stretches that stand out most from a common rate, less the drop, get it.
    common = ((missed_before + missed) / (asked_before + asked)).clip(1e-6, 1 - 1e-6)
    scores = surprise(missed, asked, common) + surprise(asked_before - missed_before, asked_before, 1 - common)
    drops = missed / asked - missed_before / np.maximum(asked_before, 1)
    candidates = []
    for at in np.argsort(-scores * (1 - DROP / np.maximum(drops, DROP)) ** 2)[:_CANDIDATES].tolist():
        calm, group = (Sample(int(n - k), int(k)) for k, n in (before[at], stretches.sums[at]))
        candidates.append((log_evidence(calm, group, DROP), at, calm, group))
    evidence, at, calm, group = max(candidates)
    if evidence < math.log(_EPOCHS * len(scores) / false_alarms):
        return None
    when = slices.name(stretches.first[at], stretches.last[at])
    return f"Only {group} own codes came back {when}, against {calm} before that.", int(group.missed)


def recall_lost(totals: Totals, false_alarms: float = FALSE_ALARMS) -> list[Finding]:
    def sample(mark: str, groups: Sequence[int | str]) -> Sample:
        return Sample(*(sum(totals.recall[mark, group, found] for group in groups) for found in (True, False)))

    comparisons = list(_comparisons(totals))
    messages: dict[tuple[str, str], str] = {}
    count = 0
    requests: dict[str, None] = {}
    for mark, words, groups, baseline in comparisons:
        calm, group = sample(mark, baseline), sample(mark, groups)
        if log_evidence(calm, group, DROP) >= math.log((len(comparisons) + 1) / false_alarms):
            shorter = " and shorter" if isinstance(groups[0], int) else ""
            messages.setdefault(
                (mark, words), f"Only {group} {mark} came back {words}, against {calm} when calm{shorter}."
            )
            requests |= dict.fromkeys(request for each in groups for request in totals.missed.get((mark, each), []))
            count = max(count, int(group.missed), len(requests))
    if not messages and (lost := _lost_over_time(totals, false_alarms / (len(comparisons) + 1))):
        messages["own codes", "over time"], count = lost
        requests = dict.fromkeys(totals.last_missed)
    return (
        [Finding("recall_lost", "fail", count, list(requests), " ".join(list(messages.values())[:2]))]
        if messages
        else []
    )


class RecentRecall:
    """The latest answers against all before them, for a probe that has no calm of its own to compare with."""

    def __init__(self) -> None:
        self._recent: deque[bool] = deque()
        self._before = Sample(0, 0)
        self.is_lost = False

    def note(self, returned: bool) -> None:
        self._recent.append(returned)
        if len(self._recent) > _RECENT_ANSWERS:
            oldest = self._recent.popleft()
            if not self.is_lost:  # a loss that lasts must not become the baseline
                self._before = Sample(self._before.found + oldest, self._before.missed + (not oldest))
        self.is_lost = log_evidence(self._before, Sample.of(self._recent), DROP) >= -math.log(_STANDING_FALSE_ALARMS)


@register_check
class Recall(Check):
    name = "recall"
    order = 40
    next_steps: ClassVar = {
        "recall_lost": (
            "Read the sample of unproven answers, in the column `answer`. Garbage points to corrupt KV; sound "
            "text, to a model that can't use this length."
        ),
    }

    def so_far(self, run: Run) -> list[Finding]:
        return recall_lost(run.totals, FALSE_ALARMS / 2)

    def result(self, run: Run) -> Result:
        # An audit's own tests take half of the budget for false alarms.
        return recall_lost(run.totals, FALSE_ALARMS / (2 if run.manifest.audit else 1))
