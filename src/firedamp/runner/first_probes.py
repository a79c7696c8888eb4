"""The first requests of a run: they try each key, warm the target up, and learn its token costs and how to ask it.

They are sent from this process, before there is a cluster or a folder, so that a wrong key or model is reported in
seconds and leaves nothing behind. Their records are handed to the collector afterwards.
"""

import asyncio
import functools
import math
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from firedamp.drive.additions import Additions
from firedamp.drive.budget import Budget
from firedamp.drive.driver import Driver
from firedamp.drive.protocols import Checkpoint, Lease
from firedamp.drive.sources import Batch, asked_wait_s
from firedamp.drive.timeline import Timeline
from firedamp.record.manifest import Cost, Manifest, Miscount
from firedamp.record.rows import Part, Recipe, Record
from firedamp.runner import adaptation
from firedamp.runner.answer_probes import repeats_last_answer
from firedamp.runner.interrupts import Interrupts
from firedamp.runner.other_apis import ApiProber
from firedamp.runner.preparation import Prepared
from firedamp.runner.task_choice import TaskChooser
from firedamp.runner.tool_probes import ToolProber
from firedamp.spec.errors import InputError, suggestion
from firedamp.spec.urls import route
from firedamp.traffic import costs
from firedamp.traffic.arrivals import Share
from firedamp.traffic.canaries import owners
from firedamp.traffic.history import NO_HISTORY, History
from firedamp.traffic.recipes import TICKET_TOKENS, Recipes, most_reasoning_tokens
from firedamp.wire.dialect import DIALECTS

_AT_ONCE, _MANY_AT_ONCE = 4, 24
_FULLY_PROBED = 16  # tenants; each of the others is only let in and priced
_COUNTING_TOKENS = 4  # of output, in a probe that is sent only to be counted
_ATTEMPTS = 3
_RESEND_S = 0.25
_PASSING = ("overload", "server", "transport", "gateway_timeout", "abort")  # a batch sees to rate limits itself
_WORST_TOKENS_TO_ESTIMATE = 2.5  # a token for each byte; the budget assumes it until the target has counted a prompt
_MOST_BLOCKS = 33
_PAD_WORDS = 96
_UNUSED_DOCUMENT = 10_000
_CONFIRMING_BLOCKS = 32
_MORE_ROOM = 4  # times its budget, for a probe whose reasoning used that up
_SAME_OUTPUT = 1.15  # a few tokens, at the probes' budgets
_TEMPLATE_TOKENS, _SPARE_TOKENS = 64, 16


def _may_pass(record: Record, has_new_key: bool) -> bool:
    cut_short = record.ending == "replied" and not record.refusal and not record.finish_reason
    return cut_short or record.refusal in _PASSING or (record.refusal == "credentials" and has_new_key)


def _met_silence(record: Record) -> bool:
    is_plain = record.blocks == 1 and not (record.endpoint or record.tools)
    return record.ending == "deadline" and is_plain and not (record.first_token_s or record.refusal)


def _alike(prepared: Prepared, first: list[str], others: list[str]) -> dict[str, str]:
    """Pairs each of the others with one of the first that the target can't tell from it, if there is one."""
    keys, manifest = prepared.keys, prepared.manifest
    if manifest.target.group_header:
        return {}
    sent = {each.name: (keys.of(each.name), keys.headers(each.name), each.body) for each in manifest.scenario.tenants}
    return {other: one for other in others for one in first if sent[one] == sent[other]}


class _NoAnswer(Exception):
    """A short probe met silence until its deadline. That fails the run, and each later request would wait as long."""


@dataclass
class _Pause:
    """A source, so that stopping the driver ends it."""

    seconds: float

    async def play(self, driver: Driver) -> None:
        await asyncio.sleep(self.seconds)


class Prober:
    def __init__(self, prepared: Prepared, budget: Budget, timeline: Timeline, first_serial: int = 0) -> None:
        self._prepared = prepared
        self._manifest = prepared.manifest  # with what has been learnt so far
        self._recipes = Recipes(prepared.manifest)
        self._budget = budget
        self._timeline = timeline
        self._driver = Driver(prepared.manifest, prepared.keys, self, Share(), first_serial)
        self._tenants = prepared.manifest.tenants or [tenant.name for tenant in prepared.manifest.scenario.tenants]
        self._first_tenants = self._tenants[:_FULLY_PROBED]
        self._alike = _alike(prepared, self._first_tenants, self._tenants[_FULLY_PROBED:])
        self._spent_before = budget.spent
        self.records: list[Record] = []
        self._tokens_to_estimate = _WORST_TOKENS_TO_ESTIMATE
        self._counts_streams = True  # the costs are learnt from streamed probes, not from unstreamed ones

    @property
    def next_serial(self) -> int:
        return self._driver.outbox.next_serial

    async def accept(self, rows: pa.Table | None, checkpoint: Checkpoint) -> int:
        """The records are kept as objects instead, since their lengths are yet to be learnt."""
        return checkpoint.batch

    async def spend(self, tokens: int) -> bool:
        return self._budget.spend(round(tokens * self._tokens_to_estimate))

    async def run(self, interrupts: Interrupts) -> Manifest:
        await self._drive(self._probe(), interrupts)
        self._manifest = self._learnt()
        is_served = any(record.finish_reason for record in self.records)
        if self._manifest.corpus and is_served and not (interrupts.reason or self._manifest.stopped):
            estimated = costs.with_passages(self._manifest.costs, self._manifest.corpus.passages)
            self._adopt(costs=replace(estimated, run_tokens=self._driver.recipes.answer_tokens))
            await self._drive_anew(self._count_passages(), interrupts)
        if self._manifest.repeats_codes and not (interrupts.reason or self._manifest.stopped):
            await self._drive_anew(self._choose_tasks(), interrupts)
        if is_served and not (interrupts.reason or self._manifest.stopped):
            await self._drive_anew(self._try_features(), interrupts)
        return self._manifest

    async def _drive_anew(self, probes: Coroutine[None, None, None], interrupts: Interrupts) -> None:
        """Takes a new driver, since building and grading need what has been learnt."""
        self._driver = Driver(self._manifest, self._prepared.keys, self, Share(), self.next_serial)
        await self._drive(probes, interrupts)

    async def _count_passages(self) -> None:
        assert self._manifest.corpus
        passages, earlier = self._manifest.corpus.passages, len(self.records)
        if not self._manifest.costs.estimated:
            parts = (Part("passage", at) for at in range(len(passages)))
            await self._send_for_counts(*(self._recipe(self._tenants[0], parts=[part], blocks=1) for part in parts))
        self._adopt(costs=costs.with_passages(self._manifest.costs, passages, self.records[earlier:]))
        for record in self.records[earlier:]:
            self._recipes.priced(record)

    async def _try_features(self) -> None:
        """Tries the other APIs that the run may use, and then tools on each."""
        self._adopt(other_apis={}, tool_use={})
        ask, earlier = functools.partial(self._ask, self._tenants[0]), len(self.records)
        self._adopt(other_apis=await ApiProber(self._manifest, ask).probe())
        self._manifest = await ToolProber(self._manifest, self._driver.serial, ask, self._send).probe()
        self._adopt(repeats_last_answer=await repeats_last_answer(self._manifest, self._driver.serial, self._send))
        if self._manifest.scenario.image_share:
            await self._price_images(ask)
        for record in filter(costs.has_credible_count, self.records[earlier:]):  # they were sent to be counted
            record.prompt_tokens = record.server_prompt_tokens or 0
            record.new_tokens = min(record.new_tokens, record.prompt_tokens)

    async def _price_images(self, ask: adaptation.Ask) -> None:
        """Raises unless every API of the workload takes an image."""
        manifest, number = self._manifest, self._recipes.numbering.chosen(self._driver.serial(), self._tenants[0])
        for endpoint in manifest.endpoints:
            name, omitted = manifest.api_name(endpoint), manifest.api(endpoint).rejected_fields
            if not DIALECTS[name].takes_images:
                raise InputError(f"the scenario has an `image_share`, and the {name} API takes no images")
            record = await ask(
                image=number, endpoint=endpoint, omitted=omitted, output_tokens=self._recipes.answer_tokens
            )
            if record and record.refusal in ("request", "server"):
                said = " ".join((record.error or "").split())[:300]
                raise InputError(f"the scenario has an `image_share`, and the {name} API refused an image ({said})")
            if record and record.server_prompt_tokens and not (endpoint or manifest.costs.estimated):
                tokens = max(0, record.server_prompt_tokens - record.prompt_tokens)
                self._adopt(costs=replace(self._manifest.costs, image=tokens))
                record.prompt_tokens = record.new_tokens = record.server_prompt_tokens

    async def _choose_tasks(self) -> None:
        self._recipes = Recipes(self._manifest)
        self._manifest = await TaskChooser(self._manifest, self._driver.serial, self._send).choose()

    async def _drive(self, probes: Coroutine[None, None, None], interrupts: Interrupts) -> None:
        await self._driver.start()
        await self._driver.renew(Lease(self._timeline.clock_s))
        probing = asyncio.create_task(probes)
        try:
            while not (await asyncio.wait([probing], timeout=0.2))[0]:
                await self._driver.renew(Lease(self._timeline.clock_s))
                if interrupts.reason:
                    await self._driver.stop(hang_up=True)
        finally:
            await self._driver.close()
        try:
            probing.result()
        except _NoAnswer as error:
            self._adopt(stopped=str(error))

    def _learnt(self) -> Manifest:
        """Returns the manifest with all that the probes have shown, and corrects their own lengths by it."""
        counted = [record for record in self.records if record.stream == self._counts_streams]
        learnt = costs.learn_parts(costs.learn(counted, self._tenants, self._alike), counted)
        miscount = next((each for each in self._manifest.miscounts if each.of == "prompt"), None)
        manifest = replace(
            self._manifest,
            costs=costs.in_doubt(learnt, miscount) if miscount else learnt,
            repeats_codes=any(record.own_code for record in self.records),
            hides_reasoning=self._manifest.reasoning_allowance > 0 and not adaptation.shows_reasoning(self.records),
            opens_in_reasoning=adaptation.opens_in_reasoning(self.records),
            served_models=sorted({r.server_model for r in self.records if r.server_model and r.blocks == 1}),
        )
        recipes = Recipes(manifest)
        for record in self.records:
            recipes.priced(record)
            if record.ask == "brief" and costs.has_credible_count(record):  # a wording whose cost is not learnt
                record.prompt_tokens = record.new_tokens = record.server_prompt_tokens or 0
        return manifest

    def _adopt(self, **learnt: Any) -> None:
        self._manifest = replace(self._manifest, **learnt)
        self._recipes = Recipes(self._manifest)

    def _recipe(self, tenant: str, **parts: Any) -> Recipe:
        shortest = self._recipes.chosen(self._driver.serial(), tenant, "probe", 1, TICKET_TOKENS)
        recipe = self._recipes.priced(replace(shortest, **{"stream": self._counts_streams} | parts))
        recipe.patience_s = self._manifest.scenario.deadline.for_short_probe(recipe.prompt_tokens, recipe.output_tokens)
        return recipe

    async def _ask(self, tenant: str, **parts: Any) -> Record | None:
        return next(iter(await self._send(self._recipe(tenant, **parts))), None)

    async def _send(self, *recipes: Recipe, history: History = NO_HISTORY, at_once: int = _AT_ONCE) -> list[Record]:
        """Returns each recipe's last record. One that met a passing failure is sent again, as a new request."""
        settled: list[Record] = []
        wait_s = 0.0
        for attempts_left in reversed(range(_ATTEMPTS)):
            keys = {tenant: self._prepared.keys.of(tenant) for tenant in self._tenants}
            batch = Batch(list(recipes), at_once, Additions(history))
            await self._driver.play(_Pause(wait_s))
            await self._driver.play(batch)
            await self._driver.drain()
            self.records += batch.records
            self._settle_budget()
            if batch.records and all(map(_met_silence, batch.records)):
                raise _NoAnswer(f"the target did not answer a short prompt in {batch.records[0].deadline_s:.0f} s")
            failed = {
                number: record
                for number, record in batch.latest.items()
                if attempts_left and _may_pass(record, keys[record.tenant] != self._prepared.keys.of(record.tenant))
            }
            settled += [record for number, record in batch.latest.items() if number not in failed]
            recipes = tuple(self._recipes.anew(r, self._driver.serial()) for r in recipes if r.number in failed)
            if not recipes:
                break
            wait_s = max(_RESEND_S, *map(asked_wait_s, failed.values()))
        return settled

    async def _send_for_counts(self, *recipes: Recipe) -> None:
        """Sends prompts to have them counted, and again with more room where a spent budget cost the count."""
        for record in filter(adaptation.ran_out_uncounted, await self._send(*recipes)):
            shape = {name: getattr(record, name) for name in ("blocks", "pad_words", "needle_block", "parts")}
            tokens = min(_MORE_ROOM * record.output_tokens, TICKET_TOKENS + most_reasoning_tokens(self._manifest))
            if tokens > record.output_tokens:
                await self._ask(record.tenant, output_tokens=tokens, **shape)

    def _settle_budget(self) -> None:
        """Replaces the cautious charges with the target's own counts."""
        sent = [record for record in self.records if record.sent_at]
        counted = {r.number: r.server_prompt_tokens or 0 for r in sent if costs.has_credible_count(r)}
        self._tokens_to_estimate = max([1.0, *(counted.get(r.number, 0) / r.prompt_tokens for r in sent)])
        margin = 1 + self._prepared.manifest.costs.error_share
        self._budget.spent = self._spent_before + sum(
            counted.get(r.number, round(r.prompt_tokens * margin * self._tokens_to_estimate)) + r.output_tokens
            for r in sent
        )

    async def _probe(self) -> None:
        greetings = await self._greet()
        first = self._tenants[0]
        ask = functools.partial(self._ask, first)
        if allowance := await adaptation.find_reasoning_allowance(ask, greetings, self._manifest.target):
            self._adopt(reasoning_allowance=allowance)
            if any(map(adaptation.ran_out_uncounted, greetings)):
                greetings = await self._send(*map(self._recipe, self._first_tenants))
        if not any(record.finish_reason for record in self.records):
            return
        if counted := next((record for record in greetings if record.server_prompt_tokens and record.stream), None):
            greetings = await self._compare_counts(counted) or greetings
        blocks = 0
        if any(record.server_prompt_tokens for record in greetings):
            room = min(self._recipes.longest_prompt, (self._manifest.target.limits.tokens or math.inf) / 4)
            blocks = max(2, min(_MOST_BLOCKS, int((room - Cost().fixed) / Cost().block)))
            await self._send_for_counts(
                *(self._recipe(tenant, blocks=blocks) for tenant in self._first_tenants),
                self._recipe(first, pad_words=_PAD_WORDS),
                self._recipe(first, needle_block=0),
                *(self._recipe(first, parts=[part]) for part in self._parts_to_price(blocks)),
            )
        await self._price_other_tenants(blocks)
        padding = await adaptation.find_padding(ask, allowance)
        rejected = self._manifest.rejected_fields + padding.rejected
        self._adopt(padding=padding.fields, padding_proven=padding.proven, rejected_fields=rejected)
        await self._compare_output_counts()

    async def _price_other_tenants(self, blocks: int) -> None:
        """Tries the keys of the tenants beyond the first, and with `blocks` has their prompts counted."""
        manifest, others = self._manifest, self._tenants[_FULLY_PROBED:]
        tokens = max(_COUNTING_TOKENS, DIALECTS[manifest.target.dialect].least_output_tokens)
        brief = {} if manifest.reasoning_allowance else {"output_tokens": tokens}
        at_once = _AT_ONCE if manifest.target.live else _MANY_AT_ONCE
        for count in (1, blocks) if blocks else (1,):
            tenants = [tenant for tenant in others if count > 1 or tenant not in self._alike]
            recipes = [self._recipe(tenant, blocks=count, **brief) for tenant in tenants]
            for record in await self._send(*recipes, at_once=at_once) if recipes else ():
                if count == 1:
                    self._check_welcome(record)

    async def _compare_output_counts(self) -> None:
        """Checks that an output which fills its budget is counted alike, streamed and not."""
        full = [r for r in self.records if r.finish_reason == "length" and r.server_output_tokens and r.stream]
        if not full or self._manifest.reasoning_allowance:  # some servers leave reasoning out of their count
            return
        streamed = full[-1]
        shape = {"ask": streamed.ask, "padding": streamed.padding, "output_tokens": streamed.output_tokens}
        whole = await self._ask(streamed.tenant, stream=False, **shape)
        if whole and whole.finish_reason == "length" and whole.server_output_tokens:
            counts = streamed.server_output_tokens or 0, whole.server_output_tokens
            if max(counts) > _SAME_OUTPUT * min(counts):
                miscount = Miscount("output", [streamed.request_id, whole.request_id], *counts)
                self._adopt(miscounts=[*self._manifest.miscounts, miscount])

    async def _compare_counts(self, streamed: Record) -> list[Record]:
        """Checks that a prompt is counted alike, streamed and not. Returns new greetings if the old must not be used.

        Gateways count a stream's tokens themselves, so where the two differ the unstreamed count is likelier true.
        """
        tenant = streamed.tenant
        unstreamed = await self._ask(tenant, stream=False)
        if not (unstreamed and (gap := costs.count_gap(streamed, unstreamed))):
            return []
        room = (self._manifest.target.limits.tokens or math.inf) / 2 - Cost().fixed
        blocks = int(max(1, min(_CONFIRMING_BLOCKS, room / Cost().block)))
        longer, whole = await self._ask(tenant, blocks=blocks), await self._ask(tenant, blocks=blocks, stream=False)
        # A gap that is small, and doesn't grow with the prompt, is only a chat template that one count leaves out.
        if not (longer and whole and costs.count_gap(longer, whole) > min(2 * gap + _SPARE_TOKENS, _TEMPLATE_TOKENS)):
            return []
        counts = longer.server_prompt_tokens or 0, whole.server_prompt_tokens or 0
        self._adopt(miscounts=[Miscount("prompt", [longer.request_id, whole.request_id], *counts)])
        self._counts_streams = not costs.has_credible_count(whole)
        return [] if self._counts_streams else await self._send(*map(self._recipe, self._first_tenants))

    def _parts_to_price(self, blocks: int) -> Iterator[Part]:
        """One of each kind that the workload has, and a document of each group's."""
        scenario, first = self._manifest.scenario, self._tenants[0]
        if scenario.sessions:
            yield Part("system", _UNUSED_DOCUMENT)
        if scenario.public_prefixes or scenario.trace or scenario.sessions:
            yield from (Part("public", _UNUSED_DOCUMENT + count, None, count) for count in (0, blocks))
        if scenario.shared_documents or scenario.trace or self._manifest.plays_episodes:
            yield Part("shared", _UNUSED_DOCUMENT, first)
        for group in owners(scenario)[len(scenario.tenants) :]:
            yield Part("shared", _UNUSED_DOCUMENT, group, blocks)
        if scenario.conversations or scenario.sessions or self._manifest.tries_all_features:
            yield Part("turn", self._recipes.numbering.chosen(self._driver.serial(), first), first)

    async def _greet(self) -> list[Record]:
        """One short request as each of the first tenants, in a form that the target takes."""
        greetings = await self._send(*map(self._recipe, self._first_tenants))
        if refused := next(filter(adaptation.is_turned_down, greetings), None):
            ask = functools.partial(self._ask, refused.tenant)
            if rejected := await adaptation.find_rejected_fields(ask, refused, self._manifest.target.dialect):
                self._adopt(rejected_fields=rejected)
                # Without `stream_options`, only an unstreamed reply is sure to count its tokens.
                self._counts_streams = "stream_options" not in rejected
                greetings = await self._send(*map(self._recipe, self._first_tenants))
        for record in greetings:
            self._check_welcome(record)
        return greetings

    def _check_welcome(self, record: Record) -> None:
        """Raises if the target turns down a plain, short request for a reason that the user must mend."""
        target, keys = self._prepared.manifest.target, self._prepared.keys
        url, said = target.shown_url, f"HTTP {record.status}: {' '.join((record.error or '').split())[:300]}"
        if record.refusal == "credentials":
            if source := keys.source(record.tenant):
                raise InputError(f"{url} rejected the key of {record.tenant}, from {source} ({said})")
            if keys.headers(record.tenant) != keys.public_headers(record.tenant):
                hint = "if it wants a key too, give --api-key-env NAME"
                raise InputError(f"{url} rejected the credentials in the headers of {record.tenant}; {hint} ({said})")
            raise InputError(f"{url} wants a key for {record.tenant}; give --api-key-env NAME ({said})")
        if record.refusal == "content_filter":
            raise InputError(f"a content filter at {url} blocked a short request; lift it for the test's keys ({said})")
        if record.refusal == "request" and target.groups_by == "cache_salt" and "cache_salt" in said:
            raise InputError(f"{url} rejects cache_salt; give --groups-by credential or header:NAME ({said})")
        if record.refusal == "request" or record.status == 404:
            models = self._prepared.models
            if models and target.model not in models:
                hint = suggestion(target.model or "", models)
                raise InputError(f"{url} rejected the model {target.model!r}; {hint} ({said})")
            raise InputError(f"{route(url, target.path)} turned down a short request for {target.model!r} ({said})")
