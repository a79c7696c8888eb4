"""`broken_tool_call`: tool calls whose arguments are known in advance went wrong, and the model is not the cause.

Models get calls wrong too, so they are judged by the same contrasts as other known answers. But a model seldom cuts its
JSON short, mixes two calls, or writes one as text, so for those a quarter of a contrast's margin is enough.
"""

from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np

from firedamp.judge.check import Check, NotCovered, Result, Run, Section, register_check
from firedamp.judge.checks.corrupt_output import FALSE_ALARMS, MOST_WRONG, checked
from firedamp.judge.columns import Columns
from firedamp.judge.contrasts import IMPOSSIBLE, OUTPUT_POSITION, RIGHT, SLIP, Contrast, Contrasts
from firedamp.judge.missing import Missing
from firedamp.judge.stats.breakdown import Breakdown
from firedamp.judge.stats.buckets import counts
from firedamp.record.manifest import Manifest
from firedamp.record.rows import PARSERS_DAMAGE
from firedamp.record.summary import Finding, ToolCalls
from firedamp.traffic.mix import wants_tools
from firedamp.traffic.tasks import looks_lines_up
from firedamp.wire.dialect import AUTO_TOOL_CHOICE

_UNSEEN_MARGIN = 0.25  # at most, of a condition that changes nothing in what the model reads
_TELLING_GAP = 0.2  # a fault in the streams of one API of three gives a third


@register_check
class BrokenToolCall(Check):
    name = "broken_tool_call"
    order = 36
    next_steps: ClassVar = {
        "broken_tool_call": (
            "Read these requests' calls, in the column `answer`. Then look at the engine's tool parser, and at any "
            "gateway that translates between APIs."
        ),
    }

    def __init__(self) -> None:
        self._contrasts = Contrasts()
        self._wrong = Breakdown()
        self._damage: Counter[tuple[str | None, str | None]] = Counter()  # by endpoint and kind; the right ones too

    def merge(self, other: Self) -> None:
        self._contrasts.merge(other._contrasts)
        self._wrong.merge(other._wrong)
        self._damage.update(other._damage)

    def update(self, rows: Columns) -> None:
        if not rows.manifest.tool_use:
            return
        if (wanted := rows.asks_for_calls & checked(rows) & ~rows.among("role", "probe")).any():
            rows = rows.only(wanted)
            wrong = rows.has("damage")
            self._contrasts.count(
                rows, np.select([rows.among("damage", *PARSERS_DAMAGE), wrong], [IMPOSSIBLE, SLIP], RIGHT)
            )
            self._wrong.count(rows, ~rows.nothing, wrong)
            self._damage.update(counts(rows.rows["endpoint"], rows.rows["damage"]))

    def _all(self, manifest: Manifest, wrong_from: int = SLIP) -> list[Contrast]:
        contrasts = self._contrasts.all(manifest, FALSE_ALARMS / 2, wrong_from)
        return [each for each in contrasts if each.condition != OUTPUT_POSITION]

    def _cause(self, manifest: Manifest) -> Contrast | None:
        proven = [each for each in self._all(manifest) if each.is_proven]
        proven += [each for each in self._all(manifest, IMPOSSIBLE) if each.differs and each.margin <= _UNSEEN_MARGIN]
        return max(proven, key=lambda each: each.separation, default=None)

    def is_unsettled(self, manifest: Manifest) -> bool:
        """Whether more answers might turn what has been seen into a finding."""
        gaps = (each.baseline.rate - each.group.rate for each in self._all(manifest) if each.margin <= _UNSEEN_MARGIN)
        is_often = self._wrong.overall.bad > MOST_WRONG * self._wrong.overall.asked
        is_odd = any(gap > _TELLING_GAP for gap in gaps) or bool(self._all(manifest, IMPOSSIBLE))
        return (is_often or is_odd) and not self._cause(manifest)

    def _wrong_by(self, manifest: Manifest) -> tuple[dict[str, int], dict[str, int]]:
        """Counts the wrong answers by kind, and by API."""
        kinds, apis = Counter[str](), Counter[str]()
        for (endpoint, kind), count in sorted(self._damage.items(), key=str):
            if kind:
                kinds[kind] += count
                apis[manifest.api_name(endpoint)] += count
        return dict(kinds.most_common()), dict(apis.most_common())

    def so_far(self, run: Run) -> list[Finding]:
        if not (self._wrong.overall.bad and (cause := self._cause(run.manifest))):
            return []
        kinds, apis = self._wrong_by(run.manifest)
        what = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in kinds.items())
        words = f"{self._wrong.overall} answers with tool calls went wrong ({what}). They went wrong {cause}."
        if len(run.manifest.tool_use) > 1:
            words += f" By API: {', '.join(f'{count:,} on {name}' for name, count in apis.items())}."
        return [Finding(self.name, "fail", self._wrong.overall.bad, self._wrong.requests, words)]

    def result(self, run: Run) -> Result:
        manifest = run.manifest
        yield from self.so_far(run) or list(self._doubts(manifest))[:1]
        if manifest.audit or wants_tools(manifest):
            yield from map(NotCovered, self._not_covered(manifest))
        if answers := self._wrong.overall.asked:
            yield Section("tool_calls", ToolCalls(answers, self._wrong_by(manifest)[0]))

    def _doubts(self, manifest: Manifest) -> Iterator[Missing]:
        advice = "Read their calls, in the column `answer`, and run it for longer."
        if share := self._wrong.clearly_over(MOST_WRONG, FALSE_ALARMS):
            cause = f"{share} answers with tool calls{share.scope} went wrong, which is over a third"
            yield Missing(f"{cause}, and no contrast tells whether the model or the service is the cause.", advice)
        for contrast in self._all(manifest) if self._wrong.overall.bad else ():
            if contrast.is_suspect:
                yield Missing(
                    f"Tool calls went wrong {contrast}. That is no chance, but the model is not ruled out.", advice
                )

    def _not_covered(self, manifest: Manifest) -> Iterator[str]:
        if not looks_lines_up(manifest, 0):
            yield "tool calls (the model can't look a line up)"
            return
        heard = {endpoint for endpoint, _ in self._damage}
        for endpoint in manifest.endpoints:
            name, rejected = manifest.api_name(endpoint), manifest.api(endpoint).rejected_fields
            if endpoint not in heard and name in (manifest.scenario.endpoints or [name]):
                reasons = {
                    "it takes no tools": "tools" in rejected,
                    "it parses none, so tools went with tool_choice: none": AUTO_TOOL_CHOICE in rejected,
                    "no request with tools was served": name not in manifest.tool_use,
                    "none was made reliably": not manifest.tools_on(endpoint).calls,
                }
                why = next((why for why, holds in reasons.items() if holds), "none was asked for")
                yield f"tool calls on {name} ({why})"
        if heard and all(use.calls < 2 for use in manifest.tool_use.values()):
            yield "parallel tool calls (none were made reliably)"
