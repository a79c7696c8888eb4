"""Missing evidence from calm answers that did not prove that their prompt was read.

Sound models miss some tickets, so a share over a tenth must be more than chance. An answer that quotes another code of
its own prompt shows a model's slip, and those count only when they are clearly over a tenth. Any other text may be
garbage or a stranger's, and counts as soon as a sound model would hardly give so many.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Self

import numpy as np
import pyarrow.compute as pc

from firedamp.judge.check import Check, Run, register_check
from firedamp.judge.columns import Columns, Mask
from firedamp.judge.missing import Missing
from firedamp.judge.objectives import has_stated_share
from firedamp.judge.stats.breakdown import BadShare, Breakdown, chance_of_so_many
from firedamp.record.manifest import Manifest
from firedamp.traffic.recipes import TICKET_TOKENS, most_reasoning_tokens

MOST_UNPROVEN = 0.1
_SOUND_MISSES = 0.02
_SOUND_MISSES_UNMARKED = 0.06  # where a slip may quote no mark: in free writing, or from a shared prefix
_FALSE_ALARMS = 1e-3
_REQUESTS_SHOWN = 3
# Kinds of unproven answer, with the advice for each where the usual one doesn't fit.
_KINDS = {
    "degenerate": None,
    "from another model": "Switch the gateway's fallback off; if the names in `server_model` are replicas, use one.",
    "stopped by a content filter": "Exempt the test's keys from that filter.",
}


def _quotes_its_prompt(rows: Columns) -> Mask:
    owners, marks = rows.items("marks")
    own_codes = pc.and_(marks.field("in_prompt"), pc.not_equal(marks.field("kind"), "dye"))
    return rows.at(owners[own_codes.to_numpy(zero_copy_only=False)])


def _had_all_the_room(rows: Columns) -> Mask:
    """Requests whose output budget could not be grown."""
    context = rows.manifest.target.context_tokens or np.inf
    fills_context = rows["prompt_tokens"] + 2 * rows["output_tokens"] > context
    return np.asarray(fills_context | (rows["output_tokens"] >= most_reasoning_tokens(rows.manifest)))


@register_check
class Unproven(Check):
    name = "unproven"
    order = 20

    def __init__(self) -> None:
        self._unproven = Breakdown()
        self._counts: Counter[str] = Counter()

    def merge(self, other: Self) -> None:
        self._unproven.merge(other._unproven)
        self._counts.update(other._counts)

    def update(self, rows: Columns) -> None:
        # A reuse audit asks in other words. A reply that is broken counts among the errors.
        answers = rows.owed & rows.among("outcome", "useful", "unproven") & ~rows.has("arm")
        answers &= ~rows.among("ending", "deadline") & ~rows.rows_with("findings", "false_success")
        answers &= (rows["output_tokens"] >= TICKET_TOKENS) & ~has_stated_share(rows)
        # Tasks have their own check, so here an answer to one needs only its ticket.
        answers &= ~rows.among("ask", "repeat") & ~(rows.asks_for_calls & rows.has("damage"))
        unproven = answers & rows.among("outcome", "unproven") & ~(rows["own_code"] & rows.has("damage"))
        self._unproven.count(rows, answers, unproven)
        slips = _quotes_its_prompt(rows) & ~rows["own_code"] & ~rows["degenerate"] & ~rows.fallback
        out_of_room = rows.ordinary & rows.calm & rows.within_limit & rows.out_of_room
        masks = {
            "unexplained": unproven & ~slips,
            "unmarked": answers & (rows.among("ask", "free", "brief") | rows.at(rows.items("parts")[0])),
            "ordinary": answers & rows.ordinary,
            "ordinary unexplained": unproven & ~slips & rows.ordinary,
            "from another model": unproven & rows.fallback,
            "stopped by a content filter": unproven & rows.among("finish_reason", "content_filter"),
            "degenerate": unproven & rows["degenerate"],
            "out of room": out_of_room & _had_all_the_room(rows),
            "with room for a code": rows.answered & rows.has("finish_reason") & ~rows.out_of_room,
            "own codes": rows["own_code"],
            "answered": rows.answered,
        }
        masks["with room for a code"] &= rows["output_tokens"] >= TICKET_TOKENS
        self._counts.update({name: int(mask.sum()) for name, mask in masks.items()})

    def repeats_no_code(self, manifest: Manifest) -> bool:
        """Whether the model answers, and has never been seen to repeat a code."""
        is_excused = self._counts["own codes"] or manifest.repeats_codes or manifest.load_only
        return self._counts["with room for a code"] > 0 and not is_excused

    def hides_all_else(self, manifest: Manifest) -> bool:
        """Whether one cause explains why nothing was proven: the model, or a stop before any answer."""
        return self.repeats_no_code(manifest) or bool(manifest.stopped and not self._counts["answered"])

    def _too_many(self) -> BadShare | None:
        counted = self._counts
        for share in (
            BadShare(counted["unexplained"], self._unproven.overall.asked),
            BadShare(counted["ordinary unexplained"], counted["ordinary"], " of the workload"),
        ):
            unmarked = min(1.0, counted["unmarked"] / max(1, share.asked))
            sound = _SOUND_MISSES + unmarked * (_SOUND_MISSES_UNMARKED - _SOUND_MISSES)
            beyond_chance = chance_of_so_many(share.bad, share.asked, sound) <= _FALSE_ALARMS
            if share.bad > MOST_UNPROVEN * share.asked and beyond_chance:
                return share
        return self._unproven.clearly_over(MOST_UNPROVEN, _FALSE_ALARMS)

    def result(self, run: Run) -> Iterator[Missing]:
        counted, manifest = self._counts, run.manifest
        if self.repeats_no_code(manifest):
            yield Missing(
                f"The model can't repeat a code: none of {counted['with room for a code']:,} answers held the one "
                "that its prompt asked for, so no length or rate can be proven.",
                "For a simulator or dummy weights, give --load-only. If this is a real model, its output is garbage.",
            )
        elif share := self._too_many():
            kinds = [f"{counted[kind]:,} {kind}" for kind in _KINDS if counted[kind]]
            mostly = next((kind for kind in _KINDS if 2 * counted[kind] > self._unproven.overall.bad), None)
            kept = "Read the sample of their text, in the column `answer`"
            yield Missing(
                f"{share} calm answers{share.scope} were unproven, which is over a tenth "
                f"({'; '.join([*kinds, 'first ' + ', '.join(self._unproven.requests[:_REQUESTS_SHOWN])])}).",
                _KINDS.get(mostly or "")
                or f"{'Look them up in the logs' if manifest.keep_answers == 'none' else kept}. Garbage points to "
                "corrupt state or a bad replica; if the model only misses tickets, allow for that with --useful-share.",
            )
        if (cramped := counted["out of room"]) > MOST_UNPROVEN * (cramped + counted["ordinary"]):
            yield Missing(
                f"{cramped:,} answers used up in reasoning the largest output budget that they could be given.",
                "Limit reasoning through `body` in the target's file, or send shorter prompts.",
            )
