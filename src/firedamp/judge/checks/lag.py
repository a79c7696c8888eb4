"""What a run can't say because the tester fell behind.

A time that we may have lengthened is only known to lie in a range. The target is blamed if all of the range is bad,
and cleared if all of it is good. Anything between is missing evidence. Marks are found whenever we read them, so no
delay of ours excuses or hides a leak.
"""

from collections import Counter
from typing import Self

from firedamp.judge.check import Check, NotCovered, Result, Run, register_check
from firedamp.judge.columns import Columns, Mask
from firedamp.judge.missing import MORE_CPU, Missing

BEHIND_S = 0.5  # worth telling the user of
_BLIND_SHARE = 0.01  # as for requests that were unsent or lost


def behind(rows: Columns) -> Mask:
    return rows.has("sent_at") & (rows.own_delay_s > BEHIND_S)


def _blind(rows: Columns) -> Mask:
    """Answers that may have beaten the floor, or missed their deadline, while we weren't looking."""
    first_s, floor_s = rows["first_token_s"], rows["floor_s"]
    maybe_too_fast = ~rows["own_code"] & (first_s >= floor_s) & (first_s - rows["first_token_stalled_s"] < floor_s)
    floor_forbids = rows.answered & ~rows["node_fault"] & ~rows.fallback
    # Only a stall lets a calm request outlive its deadline. One that was over before the last read isn't in stalled_s.
    overdue = (rows["deadline_s"] > 0) & (rows["total_s"] > rows["deadline_s"])
    blind: Mask = (maybe_too_fast & floor_forbids) | (overdue & rows.among("ending", "replied") & rows.calm)
    return blind


@register_check
class Lag(Check):
    name = "lag"
    order = 100

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._worst_s = 0.0

    def merge(self, other: Self) -> None:
        self._counts.update(other._counts)
        self._worst_s = max(self._worst_s, other._worst_s)

    def update(self, rows: Columns) -> None:
        self._counts.update(
            requests=len(rows.rows),
            behind=int(behind(rows).sum()),
            blind=int(_blind(rows).sum()),
            given_up=int((rows.given_up_early & ~rows.has("finish_reason") & ~rows.has("refusal")).sum()),
        )
        self._worst_s = max(self._worst_s, float(rows.own_delay_s.max(initial=0.0)))

    @property
    def _too_blind(self) -> bool:
        return self._counts["blind"] > _BLIND_SHARE * self._counts["requests"]

    def result(self, run: Run) -> Result:
        if given_up := self._counts["given_up"]:
            cause = f"{given_up:,} request(s) reached their deadline while the tester was behind, and may have hung."
            yield Missing(cause, MORE_CPU)
        if self._too_blind:
            blind = self._counts["blind"]
            cause = f"The tester fell behind, so {blind:,} answer(s) can't be held to their floor or deadline."
            yield Missing(cause, MORE_CPU)
        if late := self._counts["behind"]:
            why = f"the tester fell behind, by up to {self._worst_s:.1f} s"
            yield NotCovered(f"the pace and times of {late:,} request(s) ({why})")
        if self._counts["blind"] and not self._too_blind:
            yield NotCovered(f"the floor or deadline of {self._counts['blind']:,} answer(s) (the tester fell behind)")
