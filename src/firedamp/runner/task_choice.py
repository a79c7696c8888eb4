"""Finds the hardest task that the model does reliably at each length.

The trials avoid all that the load is later compared by: each is cold, alone, unstreamed and of one turn. Otherwise a
fault would pass for a weak model, and be spared the task that shows it. For the same reason, damage that no model would
do is not held against a task.
"""

import functools
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator
from typing import Literal

from msgspec.structs import replace

from firedamp.record.manifest import KNOWN_ANSWERS, Costs, Manifest, Task
from firedamp.record.rows import IMPOSSIBLE_DAMAGE, Recipe, Record
from firedamp.traffic import costs, tasks
from firedamp.traffic.recipes import WORDED_TICKET_TOKENS, Recipes

# So many right answers pass a task, and as many again make up for each wrong one.
SHORT_TRIALS, LONG_TRIALS = 6, 3
MOST_WRONG = 2
_SPACING = 8
_LEAST_RIGHT = 2
_LEAST_LINES = 1.6  # with the ticket, which counts as half of one
_DEPTHS = (0.45, 0.1, 0.8, 0.3, 0.6, 0.9)
_WITHOUT_LOOKUP = ("repeat", "echo")  # the tasks of a model that can't look a line up
_MOST_WORDED_TENANTS = 16
_BUDGET_SHARE = 0.1  # of --max-total-tokens, that the trials at one length may be expected to take

Send = Callable[[Recipe], Awaitable[list[Record]]]


def lengths(manifest: Manifest) -> list[int]:
    """From a short prompt to the longest that will be set a task, but at most half the limit, as for the floor."""
    if manifest.scenario.answers != "known":
        return []
    limit = manifest.target.limits.tokens or math.inf
    recipes = Recipes(manifest)
    longest = max(recipes.longest_prompt, tasks.AUDITED_TOKENS * manifest.tries_all_features)
    longest += recipes.mix.most_added_tokens
    room = max(limit / 2, limit - 2 * tasks.TRIED_TOKENS - manifest.reasoning_allowance)
    short = int(min(tasks.short_tokens(manifest.costs), room))
    top = int(min(longest, limit / 2))
    longer = itertools.takewhile(
        lambda n: n > (short if n == top else 2 * short), (top // _SPACING**step for step in itertools.count())
    )
    most = (manifest.max_total_tokens or math.inf) * _BUDGET_SHARE
    return [n for n in (short, *sorted(longer)) if n * (SHORT_TRIALS if n == short else LONG_TRIALS) <= most]


class TaskChooser:
    def __init__(self, manifest: Manifest, serial: Callable[[], int], send: Send) -> None:
        self._recipes, self._serial, self._send = Recipes(manifest), serial, send
        self._priced: set[str] = set()
        self._ended_by: Literal["refusal", "no answer or a leak"] | None = None

    async def choose(self) -> Manifest:
        """Returns the manifest with its tasks, and with what their questions cost."""
        chosen: dict[int, Task] = {}
        ladder, reference = lengths(self._recipes.manifest), self._recipes.manifest.reference
        if reference and ladder:  # its tasks are set however they go, since that is what is compared
            for task in KNOWN_ANSWERS:
                await self._trial(task, ladder[0], _DEPTHS[0])
            if reference.tasks[min(reference.tasks)] in _WITHOUT_LOOKUP:
                await self._try_ticket_words()
            return replace(self._recipes.manifest, tasks=reference.tasks)
        candidates = list(KNOWN_ANSWERS)
        for tokens in ladder:
            trials = LONG_TRIALS if chosen else SHORT_TRIALS
            while candidates and not await self._is_reliable(candidates[0], tokens, trials):
                del candidates[0]
            if self._ended_by:
                break
            chosen[tokens] = candidates[0] if candidates else "echo"
            if tokens == ladder[0] and chosen[tokens] in _WITHOUT_LOOKUP:
                await self._try_ticket_words()
            # What the model can do at both ends, it can do between them.
            may_skip = tokens == ladder[0] and candidates and len(ladder) > 2
            if may_skip and await self._is_reliable(candidates[0], ladder[-1], LONG_TRIALS):
                chosen[ladder[-1]] = candidates[0]
                break
            if self._ended_by == "refusal":  # a hidden limit may still leave room for those
                self._ended_by = None
        is_weak = bool(self._recipes.manifest.audit and chosen) and chosen[ladder[0]] == "echo"
        repeats_at_times = is_weak and await self._repeats_at_times(ladder[0])
        return replace(self._recipes.manifest, tasks=chosen, repeats_at_times=repeats_at_times)

    async def _try_ticket_words(self) -> None:
        """Learns what the word costs for each tenant, unless a ticket is missed, of which the word may be the cause."""
        manifest, records = self._recipes.manifest, []
        has_room = any(sizes.output.longest >= WORDED_TICKET_TOKENS for sizes in self._recipes.mix.all_sizes())
        if manifest.target.live or manifest.max_total_tokens or self._ended_by or not (has_room or manifest.audit):
            return
        tenants = (manifest.tenants or [each.name for each in manifest.scenario.tenants])[:_MOST_WORDED_TENANTS]
        for tenant in itertools.islice(itertools.cycle(tenants), max(SHORT_TRIALS, len(tenants))):
            recipe = self._recipes.chosen(self._serial(), tenant, "probe", 1, WORDED_TICKET_TOKENS, stream=False)
            record = next(iter(await self._send(replace(recipe, ticket_word=True))), None)
            if not (record and record.own_code):
                return
            records.append(record)
        self._adopt(functools.reduce(costs.learn_ticket_word, records, manifest.costs), records)

    async def _repeats_at_times(self, tokens: int) -> bool:
        """A model that slips too often for a workload can still show a contrast, if it is right fairly often."""
        right = 0
        for _ in range(SHORT_TRIALS):
            record = await self._trial("repeat", tokens, 0.0)
            if (right := right + bool(record and self._is_right(record))) == _LEAST_RIGHT:
                return True
        return False

    async def _is_reliable(self, task: Task, tokens: int, needed: int) -> bool:
        right = wrong = 0
        for form, depth in zip(_forms(task), itertools.cycle(_DEPTHS), strict=False):
            if not (record := await self._trial(form, tokens, depth)):
                return False
            is_right = self._is_right(record)
            right, wrong = right + is_right, wrong + (not is_right)
            if right >= needed * (1 + wrong) or wrong > min(right + 1, MOST_WRONG):
                break
        return right >= needed * (1 + wrong)

    def _is_right(self, record: Record) -> bool:
        if record.damage:
            return record.damage in IMPOSSIBLE_DAMAGE and self._recipes.manifest.repeats_codes
        # A model that stops early is not wrong, but shows too little, and would seem wrong if it were forced on.
        each = tasks.line_tokens(self._recipes.manifest.costs, record)
        lines, asked = (record.verified_tokens or 0) / each, len(tasks.asked_lines(record))
        return lines > asked - 0.25 or (record.finish_reason == "length" and lines > _LEAST_LINES)

    async def _trial(self, task: Task, tokens: int, depth: float) -> Record | None:
        """Returns nothing once a trial has had no answer, which says nothing of the model, or has shown a leak."""
        if self._ended_by:
            return None
        manifest, aim = self._recipes.manifest, tasks.Aim("depth", depth)
        fields = {"stream": False, "temperature": manifest.scenario.temperature}
        tenant, sizes = manifest.lasting_tenants[0], (tokens, tasks.TRIED_TOKENS)
        recipe = self._recipes.with_task(self._serial(), tenant, "probe", task, sizes, aim, **fields)
        if not recipe.lines:  # the task doesn't fit
            return None
        record = next(iter(await self._send(recipe)), None)
        if not record or record.refusal or not record.finish_reason or any(not mark.in_prompt for mark in record.marks):
            self._ended_by = "refusal" if record and record.refusal else "no answer or a leak"
            return None
        if task not in self._priced:
            self._priced.add(task)
            self._adopt(costs.learn_question(manifest.costs, record), [record])
        return record

    def _adopt(self, learnt: Costs, records: list[Record]) -> None:
        self._recipes = Recipes(replace(self._recipes.manifest, costs=learnt))
        for record in records:
            self._recipes.priced(record)


def _forms(task: Task) -> Iterator[Task]:
    """A model that is set `lines` is set `copy` too, so it must do both."""
    forms: list[Task] = ["lines", "copy"] if task == "lines" else [task]
    return itertools.cycle(forms)
