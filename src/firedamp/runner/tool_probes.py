"""Finds out what each API does with tools, their results and calls, and how many calls the model makes at once.

The model has to show only once that it can make a call: on any API, streamed or not. Calls are then asked for wherever
they are allowed, so that a fault in one mode or one API shows by contrast, and doesn't pass for a weak model.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from firedamp.record.manifest import CALLS, CallTask, Manifest
from firedamp.record.rows import Record
from firedamp.runner.adaptation import Ask
from firedamp.runner.task_choice import Send
from firedamp.traffic import costs, tasks
from firedamp.traffic.mix import may_send_tools, wants_tools
from firedamp.traffic.recipes import Recipes
from firedamp.wire.dialect import AUTO_TOOL_CHOICE

_TOOL_CHOICE = re.compile(r"tool[ _-]choice")
_LEAST_TOOLS_TOKENS = 32  # that the definitions add to a prompt, under any template
_SAME_TOKENS = 64  # by which APIs may differ in how they spell tools out
_LEAST_LIMIT_TOKENS = 2048  # for the tools, a result, and two calls
_RIGHT_TO_PASS, _WRONG_TO_FAIL = 4, 2


def _is_answered(record: Record | None) -> bool:
    return bool(record and record.finish_reason and not record.refusal)


class ToolProber:
    def __init__(self, manifest: Manifest, serial: Callable[[], int], ask: Ask, send: Send) -> None:
        self._manifest, self._serial, self._ask, self._send = manifest, serial, ask, send
        self._priced: set[str] = set()
        self._unparsed: set[str | None] = set()  # the APIs on which a call came as text

    async def probe(self) -> Manifest:
        manifest = self._manifest
        has_room = (manifest.target.limits.tokens or _LEAST_LIMIT_TOKENS) >= _LEAST_LIMIT_TOKENS
        may_call = has_room and tasks.looks_lines_up(manifest, 0)
        if not (wants_tools(manifest) or (manifest.audit and may_call) or (manifest.plays_episodes and has_room)):
            return manifest
        for endpoint in manifest.endpoints:
            is_used = not manifest.scenario.endpoints or manifest.api_name(endpoint) in manifest.scenario.endpoints
            if is_used and may_send_tools(manifest, endpoint):
                await self._try_tools(endpoint)
        parsing = [each for each in manifest.endpoints if self._allows_calls(each)] if may_call else []
        for endpoint in parsing:
            if await self._is_reliable("call", endpoint):
                calls = CALLS["calls" if await self._is_reliable("calls", endpoint) else "call"]
                for each in parsing:
                    self._note_use(each, calls=calls)
                return self._manifest
        for endpoint in self._unparsed:
            self._reject(endpoint, AUTO_TOOL_CHOICE)
            await self._try_tools(endpoint)
        return self._manifest

    def _allows_calls(self, endpoint: str | None) -> bool:
        manifest = self._manifest
        is_allowed = AUTO_TOOL_CHOICE not in manifest.api(endpoint).rejected_fields
        return is_allowed and manifest.api_name(endpoint) in manifest.tool_use

    def _adopt(self, **learnt: Any) -> None:
        self._manifest = replace(self._manifest, **learnt)

    def _note_use(self, endpoint: str | None, **learnt: Any) -> None:
        use = replace(self._manifest.tools_on(endpoint), **learnt)
        self._adopt(tool_use=self._manifest.tool_use | {self._manifest.api_name(endpoint): use})

    def _reject(self, endpoint: str | None, field: str) -> None:
        api = self._manifest.api(endpoint)
        kept = [name for name in api.rejected_fields if name != AUTO_TOOL_CHOICE]
        if endpoint:
            self._adopt(other_apis=self._manifest.other_apis | {endpoint: replace(api, rejected_fields=[*kept, field])})
        else:
            self._adopt(rejected_fields=[*kept, field])

    async def _try_tools(self, endpoint: str | None) -> None:
        """Sends the definitions, and then a result too."""
        omitted, name = self._manifest.api(endpoint).rejected_fields, self._manifest.api_name(endpoint)
        self._adopt(tool_use={each: use for each, use in self._manifest.tool_use.items() if each != name})
        ask = functools.partial(self._ask, endpoint=endpoint, tools=True, omitted=omitted)
        tried, is_forbidden = await ask(), AUTO_TOOL_CHOICE in omitted
        if tried and tried.refusal == "request":
            # vLLM needs two flags to let the model choose, and none to put the tools in the prompt.
            may_forbid = not is_forbidden and _TOOL_CHOICE.search(tried.error or "")
            self._reject(endpoint, AUTO_TOOL_CHOICE if may_forbid else "tools")
            if may_forbid:
                await self._try_tools(endpoint)
        elif tried and _is_answered(tried):
            if self._is_counted("tools", tried, _LEAST_TOOLS_TOKENS if is_forbidden else 0) is False:
                self._reject(endpoint, "tools")
                return
            tried = await ask(parts=Recipes(self._manifest).tool_round(self._serial, tried.tenant, 1))
            # A template that knows no tools may drop a result, which only the count shows.
            self._note_use(
                endpoint, results=bool(tried and _is_answered(tried) and self._is_counted("result", tried, 0))
            )

    def _is_counted(self, part: str, record: Record, least_tokens: int) -> bool | None:
        """Says whether the target counted this part of the prompt, if that can be told. The first count is its cost."""
        known = self._manifest.costs
        if known.estimated or not record.server_prompt_tokens:
            return None
        error = record.server_prompt_tokens - Recipes(self._manifest).priced(replace(record)).prompt_tokens
        if (tokens := getattr(known.parts, part) + error) < least_tokens - known.error_tokens:
            return False
        if part in self._priced:
            return abs(error) <= _SAME_TOKENS
        self._priced.add(part)
        self._adopt(costs=replace(known, parts=replace(known.parts, **{part: max(0.0, tokens)})))
        return True

    async def _is_reliable(self, task: CallTask, endpoint: str | None) -> bool:
        for stream in False, True:
            right = wrong = 0
            while right < _RIGHT_TO_PASS and wrong < _WRONG_TO_FAIL:
                if not (record := await self._trial(task, endpoint, stream)):
                    return False
                is_right = bool(record.verified_tokens) and not record.damage and record.finish_reason != "length"
                right, wrong = right + is_right, wrong + (not is_right)
            if right == _RIGHT_TO_PASS:
                return True
        return False

    async def _trial(self, task: CallTask, endpoint: str | None, stream: bool) -> Record | None:
        """Returns nothing for a trial that had no answer, which says nothing of the model."""
        scenario = self._manifest.scenario
        fields = {"stream": stream, "temperature": scenario.temperature}
        recipe = Recipes(self._manifest).with_calls(
            self._serial, self._manifest.lasting_tenants[0], "probe", task, endpoint, **fields
        )
        record = next(iter(await self._send(recipe)), None)
        if not (record and _is_answered(record)):
            return None
        if task not in self._priced:
            self._priced.add(task)
            self._adopt(costs=costs.learn_question(self._manifest.costs, record))
        if record.damage == "unparsed_call":
            self._unparsed.add(endpoint)
        return record
