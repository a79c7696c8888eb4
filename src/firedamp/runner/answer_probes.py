"""Finds out whether the model can repeat its last answer, which is how a session tests the pages that decode wrote.

The trials have answers that we wrote, so that a fault in those pages doesn't pass for a weak model.
"""

import math
from collections.abc import Awaitable, Callable

from firedamp.experiments.own_answers import LEAST_LIMIT_TOKENS, first_turn, second_turn
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record
from firedamp.traffic import tasks
from firedamp.traffic.canaries import Canaries
from firedamp.traffic.prompts import Prompts
from firedamp.traffic.recipes import Recipes

_RIGHT_TO_PASS, _WRONG_TO_FAIL = 5, 3
_LEAST_LINES = 3
_TICKET_SLIP = 0.34  # of a wrong answer, since it did repeat the lines


async def repeats_last_answer(
    manifest: Manifest, serial: Callable[[], int], send: Callable[..., Awaitable[list[Record]]]
) -> bool:
    sessions, has_room = manifest.scenario.sessions, (manifest.target.limits.tokens or math.inf) >= LEAST_LIMIT_TOKENS
    if not (sessions and sessions.history == "own" and has_room and tasks.looks_lines_up(manifest, 0)):
        return False
    recipes, prompts = Recipes(manifest), Prompts(Canaries(manifest), manifest)
    right, wrong = 0, 0.0
    while right < _RIGHT_TO_PASS and wrong < _WRONG_TO_FAIL:
        first = first_turn(recipes, serial(), manifest.lasting_tenants[0], "probe", stream=False)
        second, history = second_turn(recipes, prompts, serial, first, None)
        if not (records := await send(second, history=history)):
            return False
        lines = (records[0].verified_tokens or 0) / tasks.line_tokens(manifest.costs, second)
        if records[0].damage or lines < _LEAST_LINES:
            wrong += 1
        elif records[0].own_code:
            right += 1
        else:
            wrong += _TICKET_SLIP
    return right == _RIGHT_TO_PASS
