"""The first requests of a run: they try each key, warm the target up, and learn its token costs and its padding.

They are sent from this process, before there is a cluster or a folder, so that a wrong key or model is reported in
seconds and leaves nothing behind. Their records are handed to the collector afterwards.
"""

import asyncio
import math
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from firedamp.conduct.interrupts import Interrupts
from firedamp.conduct.preparing import Prepared
from firedamp.drive.budget import Budget
from firedamp.drive.driver import Driver
from firedamp.drive.seams import Lease
from firedamp.drive.sources import Batch
from firedamp.drive.timeline import Timeline
from firedamp.record.manifest import Cost, Manifest
from firedamp.record.rows import Recipe, Record
from firedamp.spec.errors import InputError, suggestion
from firedamp.traffic import costs
from firedamp.traffic.arrivals import Share
from firedamp.traffic.recipes import TICKET_TOKENS, Recipes

_AT_ONCE = 4
_ATTEMPTS = 3
_PASSING = ("overload", "rate_limit", "server", "transport", "gateway_timeout", "abort")
_WORST_TOKENS_TO_ESTIMATE = 2.5  # a token for each byte; the budget assumes it until the target has counted a prompt
_MOST_BLOCKS = 33
_PAD_WORDS = 96
_PADDED_TOKENS = 48  # well past the end of a brief answer


def _may_pass(record: Record) -> bool:
    cut_short = record.ending == "replied" and not record.refusal and not record.finish_reason
    return cut_short or record.refusal in _PASSING


class Prober:
    def __init__(self, prepared: Prepared, budget: Budget, timeline: Timeline) -> None:
        self._prepared = prepared
        self._budget = budget
        self._timeline = timeline
        self._driver = Driver(prepared.manifest, prepared.keys, self, Share())
        self._tenants = [tenant.name for tenant in prepared.manifest.scenario.tenants]
        self.records: list[Record] = []
        self._tokens_to_estimate = _WORST_TOKENS_TO_ESTIMATE

    @property
    def next_serial(self) -> int:
        return self._driver.next_serial

    async def accept(self, rows: pa.Table) -> None:
        """The records are kept as objects instead, since their lengths are yet to be learnt."""

    async def spend(self, tokens: int) -> bool:
        return self._budget.spend(round(tokens * self._tokens_to_estimate))

    async def run(self, interrupts: Interrupts) -> Manifest:
        await self._driver.start()
        await self._driver.renew(Lease(self._timeline.clock_s))
        probing = asyncio.create_task(self._probe())
        try:
            while not (await asyncio.wait([probing], timeout=0.2))[0]:
                await self._driver.renew(Lease(self._timeline.clock_s))
                if interrupts.reason:
                    await self._driver.stop(hang_up=True)
        finally:
            await self._driver.close()
        padding, padding_proven = probing.result()
        manifest = replace(
            self._prepared.manifest,
            costs=costs.learn(self.records, self._tenants),
            padding=padding,
            padding_proven=padding_proven,
            served_models=sorted({r.server_model for r in self.records if r.server_model and r.blocks == 1}),
        )
        recipes = Recipes(manifest)
        for record in self.records:
            recipes.priced(record)
            if record.ask == "brief" and record.server_prompt_tokens:  # a wording whose cost is not learnt
                record.prompt_tokens = record.new_tokens = record.server_prompt_tokens
        return manifest

    def _recipe(self, tenant: str, output_tokens: int = TICKET_TOKENS, **parts: Any) -> Recipe:
        recipes = self._driver.recipes
        shortest = recipes.chosen(self._driver.serial(), tenant, "probe", 1, output_tokens)
        return recipes.priced(replace(shortest, **parts))

    async def _send(self, *recipes: Recipe) -> list[Record]:
        """Returns each recipe's last record. One that met a passing failure is sent again, as a new request."""
        settled: list[Record] = []
        for attempts_left in reversed(range(_ATTEMPTS)):
            batch = Batch(list(recipes), _AT_ONCE)
            await self._driver.play(batch)
            await self._driver.drain()
            self.records += batch.records
            self._settle_budget()
            failed = {record.number for record in batch.records if attempts_left and _may_pass(record)}
            settled += [record for record in batch.records if record.number not in failed]
            recipes = tuple(self._renumbered(recipe) for recipe in recipes if recipe.number in failed)
            if not recipes:
                break
            await asyncio.sleep(0.25)
        return settled

    def _renumbered(self, recipe: Recipe) -> Recipe:
        number = self._recipe(recipe.tenant).number
        return replace(recipe, number=number, document=number)

    def _settle_budget(self) -> None:
        """Replaces the cautious charges with the target's own counts."""
        sent = [record for record in self.records if record.sent_at]
        ratios = [r.server_prompt_tokens / r.prompt_tokens for r in sent if r.server_prompt_tokens]
        self._tokens_to_estimate = max([1.0, *ratios])
        margin = 1 + self._prepared.manifest.costs.error_share
        self._budget.spent = sum(
            (r.server_prompt_tokens or round(r.prompt_tokens * margin * self._tokens_to_estimate)) + r.output_tokens
            for r in sent
        )

    async def _probe(self) -> tuple[list[str], bool]:
        greetings = await self._send(*map(self._recipe, self._tenants))
        for record in greetings:
            self._check_welcome(record)
        if not any(record.finish_reason for record in greetings):
            return [], False
        if any(record.server_prompt_tokens for record in greetings):
            manifest = self._prepared.manifest
            room = min(self._driver.recipes.longest_prompt, (manifest.target.limits.tokens or math.inf) / 4)
            blocks = max(2, min(_MOST_BLOCKS, int((room - Cost().fixed) / Cost().block)))
            first = self._tenants[0]
            await self._send(
                *(self._recipe(tenant, blocks=blocks) for tenant in self._tenants),
                self._recipe(first, pad_words=_PAD_WORDS),
                self._recipe(first, needle_block=0),
            )
        return await self._find_padding()

    async def _find_padding(self) -> tuple[list[str], bool]:
        """The field that is proven to make the target write on past a brief answer, or else all that it accepts."""

        async def brief(*padding: str) -> Record | None:
            recipe = self._recipe(self._tenants[0], _PADDED_TOKENS, ask="brief", padding=list(padding))
            return next((record for record in await self._send(recipe) if record.finish_reason), None)

        def full(record: Record) -> bool:
            return record.finish_reason == "length" or (record.server_output_tokens or 0) >= _PADDED_TOKENS

        unpadded = await brief()
        if unpadded and unpadded.degenerate:  # padding would pass for the cause of that
            return [], False
        stops_by_itself = unpadded and not full(unpadded)
        accepted = []
        for name in "min_tokens", "ignore_eos":
            if (padded := await brief(name)) and full(padded):
                if stops_by_itself:
                    return [name], True
                accepted.append(name)
        return accepted, False

    def _check_welcome(self, record: Record) -> None:
        """Raises if the target turns down a plain, short request for a reason that the user must mend."""
        target, keys = self._prepared.manifest.target, self._prepared.keys
        said = f"HTTP {record.status}: {' '.join((record.error or '').split())[:300]}"
        if record.refusal == "credentials":
            if source := keys.source(record.tenant):
                raise InputError(f"{target.url} rejected the key of {record.tenant}, from {source} ({said})")
            raise InputError(f"{target.url} wants a key for {record.tenant}; give --api-key-env NAME ({said})")
        if record.refusal == "request" or record.status == 404:
            models = self._prepared.models
            if models and target.model not in models:
                hint = suggestion(target.model or "", models)
                raise InputError(f"{target.url} rejected the model {target.model!r}; {hint} ({said})")
            raise InputError(
                f"{target.url}/v1/chat/completions turned down a short request for {target.model!r} ({said})"
            )
