"""`foreign_canary`: an answer holds a mark that was not in its own prompt."""

from msgspec.structs import replace

from firedamp.judge.check import Found, Row, RowCheck, register_check
from firedamp.judge.columns import Columns
from firedamp.record.manifest import Manifest
from firedamp.record.summary import Finding, Leak
from firedamp.spec.sharing import groups_by_phase

_LEAKS_IN_MESSAGE = 2


@register_check
class ForeignCanary(RowCheck):
    name = "foreign_canary"
    order = 10
    forbids = True
    next_step = (
        "Keep real traffic off this deployment, and treat any that it has served as exposed. `firedamp repro`"
        " on this run and one of these requests gives the engine's maintainers a way to see it."
    )

    def find(self, rows: Columns) -> Found:
        owners, marks = rows.items("marks")
        return Found(rows.at(owners[~marks.field("in_prompt").to_numpy(zero_copy_only=False)]))

    def described(self, finding: Finding, rows: list[Row], manifest: Manifest) -> Finding:
        leaks = _leaks(rows, manifest)
        return replace(finding, message=_leak_message(leaks), leaks=leaks)


def _leaks(rows: list[Row], manifest: Manifest) -> list[Leak]:
    """One for each answer and source, the most telling first. Dye counts only where no code names its tenant."""
    by_phase = groups_by_phase(manifest.scenario)
    phases = {phase.name: at for at, phase in enumerate(manifest.scenario.phases)}
    leaks = []
    for row in rows:
        groups = by_phase[phases.get(row["phase"], -1)]
        sources = dict.fromkeys((m["source_request"], m["source_tenant"]) for m in row["marks"] if not m["in_prompt"])
        traced = {tenant for request, tenant in sources if request}
        leaks += [
            Leak(row["request_id"], row["tenant"], request, tenant, groups.get(tenant, tenant) != groups[row["tenant"]])
            for request, tenant in sources
            if request or tenant not in traced
        ]
    return sorted(leaks, key=lambda leak: (not leak.crossed_boundary, leak.source_request is None))


def _leak_message(leaks: list[Leak]) -> str:
    one_each: dict[str, Leak] = {}
    for leak in leaks:
        one_each.setdefault(leak.request, leak)
    return " ".join(
        f"The answer to {leak.request} ({leak.tenant}) holds text from "
        f"{leak.source_request or 'a request'} ({leak.source_tenant}), "
        f"{'across the sharing boundary' if leak.crossed_boundary else 'inside its sharing group'}."
        for leak in list(one_each.values())[:_LEAKS_IN_MESSAGE]
    )
