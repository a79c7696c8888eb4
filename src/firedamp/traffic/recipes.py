"""Turns lengths into recipes."""

import math
from typing import Any

from msgspec.structs import replace

from firedamp.record.manifest import Manifest
from firedamp.record.rows import Recipe, RequestRole
from firedamp.spec.lengths import Lengths
from firedamp.traffic.draws import draws
from firedamp.traffic.numbering import Numbering

TICKET_TOKENS = 32  # output that a ticket needs, with room to spare
NEEDLE_TOKENS = 56  # and a ticket with a needle
# Prompts that hold one block of marks, and a needle too, under common tokenizers. They are constants, since one seed
# must give the same lengths although each run's dye costs a little more or less.
MIN_PROMPT_TOKENS = 256
MIN_NEEDLED_TOKENS = 300


class Recipes:
    def __init__(self, manifest: Manifest) -> None:
        scenario, limits = manifest.scenario, manifest.target.limits
        self._manifest = manifest
        self._numbering = Numbering(scenario, manifest.seed)
        self.prompt_lengths = [Lengths(p.prompt_tokens or scenario.prompt_tokens, limits) for p in scenario.phases]
        self.output_lengths = [Lengths(p.output_tokens or scenario.output_tokens, limits) for p in scenario.phases]

    @property
    def longest_prompt(self) -> int:
        return max(lengths.longest for lengths in self.prompt_lengths)

    @property
    def answer_tokens(self) -> int:
        """Room for an unpadded answer. That is as much as the workload gives one, and the allowance for reasoning."""
        most = max(lengths.longest for lengths in self.output_lengths)
        room = max(TICKET_TOKENS, min(most, (self._manifest.target.context_tokens or 1 << 16) // 8))
        return room + self._manifest.reasoning_allowance

    def again(self, recipe: Recipe, serial: int, **fields: Any) -> Recipe:
        """The same document under a fresh ticket, which is all that is new in it."""
        number = self._numbering.chosen(serial, recipe.tenant)
        return replace(recipe, number=number, new_tokens=TICKET_TOKENS, **fields)

    def anew(self, recipe: Recipe, serial: int) -> Recipe:
        """The like of a request that was not served, under a new number. A document of its own is new too."""
        number = self._numbering.chosen(serial, recipe.tenant)
        return replace(recipe, number=number, document=number if recipe.document == recipe.number else recipe.document)

    def workload(self, phase: int, index: int, due_s: float | None = None) -> Recipe:
        scenario = self._manifest.scenario
        number = self._numbering.dealt(phase, index)
        source = draws(self._manifest.seed, "request", number)
        streams, needled, depth = next(source), next(source), next(source)
        prompt_tokens = max(self.prompt_lengths[phase].draw(source), MIN_PROMPT_TOKENS)
        output_tokens = self.output_lengths[phase].draw(source)
        # The allowance must not push a request that fits the context out of it.
        spare = (self._manifest.target.context_tokens or math.inf) - prompt_tokens - output_tokens
        allowance = self._manifest.reasoning_allowance
        return self._sized(
            number,
            "workload",
            prompt_tokens,
            output_tokens + (int(spare) if 0 <= spare < allowance else allowance),
            depth if needled < scenario.needle_share and output_tokens >= NEEDLE_TOKENS else None,
            phase=scenario.phases[phase].name,
            due_s=due_s,
            stream=streams < scenario.stream_share,
            temperature=scenario.temperature,
            padding=self._manifest.padding,
        )

    def chosen(
        self,
        serial: int,
        tenant: str,
        role: RequestRole,
        prompt_tokens: int,
        output_tokens: int,
        needle_depth: float | None = None,
        **fields: Any,
    ) -> Recipe:
        """A request outside the workload. No two of a run may share both serial and tenant.

        A budget that is meant for a ticket, but smaller than `answer_tokens`, gets the allowance for reasoning added.
        """
        if self._manifest.reasoning_allowance and TICKET_TOKENS <= output_tokens < self.answer_tokens:
            output_tokens += self._manifest.reasoning_allowance
        number = self._numbering.chosen(serial, tenant)
        return self._sized(number, role, prompt_tokens, output_tokens, needle_depth, **fields)

    def priced(self, recipe: Recipe) -> Recipe:
        """Fills in the recipe's length from its parts."""
        cost = self._manifest.costs.of(recipe.tenant)
        needle = 0 if recipe.needle_block is None else cost.needle
        tokens = cost.fixed + needle + recipe.blocks * cost.block + recipe.pad_words * cost.pad_word
        recipe.prompt_tokens = recipe.new_tokens = round(tokens)
        return recipe

    def _sized(
        self,
        number: int,
        role: RequestRole,
        prompt_tokens: int,
        output_tokens: int,
        needle_depth: float | None,
        **fields: Any,
    ) -> Recipe:
        """A prompt too short to hold one marked block is lengthened."""
        if prompt_tokens > (self._manifest.target.limits.tokens or math.inf):
            # If this is answered, only a needle from its head can show that the stated limit was wrong.
            needle_depth, output_tokens = 0.0, max(output_tokens, NEEDLE_TOKENS + self._manifest.reasoning_allowance)
        tenant = self._numbering.tenant(number)
        cost = self._manifest.costs.of(tenant)
        if prompt_tokens < max(MIN_NEEDLED_TOKENS, cost.fixed + cost.needle + cost.block):
            needle_depth = None
        room = prompt_tokens - cost.fixed - (0 if needle_depth is None else cost.needle)
        blocks = max(1, int(room / cost.block))
        recipe = Recipe(
            number=number,
            role=role,
            tenant=tenant,
            document=number,
            blocks=blocks,
            pad_words=max(0, round((room - blocks * cost.block) / cost.pad_word)),
            needle_block=None if needle_depth is None else round(needle_depth * blocks),
            prompt_tokens=0,
            new_tokens=0,
            output_tokens=output_tokens,
            omitted=self._manifest.rejected_fields,
            **fields,
        )
        if abs(self.priced(recipe).prompt_tokens - prompt_tokens) <= cost.pad_word:
            recipe.prompt_tokens = recipe.new_tokens = prompt_tokens
        return recipe
