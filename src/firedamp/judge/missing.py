"""Missing evidence: why a run is inconclusive, and what to do about it."""

from typing import NamedTuple

MORE_CPU = "Give the tester more CPU or --workers, or lower the load."
REPORT_THE_BUG = "That is a bug in Firedamp: report it, and run `firedamp report` on this folder once it is fixed."
REPORT_THE_BUG_OR_MEND_THE_PLUGIN = (
    "That is a bug in the plug-in that adds this check, or else in Firedamp. Run `firedamp report` on this folder "
    "once it is fixed."
)


class Missing(NamedTuple):
    cause: str
    advice: str

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}"
