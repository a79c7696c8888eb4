"""The run-level checks that the collector repeats while a run goes on."""

from firedamp.judge.recall import FALSE_ALARMS, recall_lost
from firedamp.judge.tally import Tally
from firedamp.record.manifest import Manifest
from firedamp.record.summary import Finding


def lasting_findings(tally: Tally, manifest: Manifest) -> list[Finding]:
    """Returns the run-level findings whose tests hold however often they are looked at.

    A failing one is shown at once and kept for good, whatever later rows say.
    """
    return recall_lost(tally, FALSE_ALARMS / 2)
