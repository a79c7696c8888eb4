"""Grows the output budget of a model whose reasoning lengthens with its prompt."""

import math

from msgspec.structs import replace

from firedamp.judge.columns import NEEDLE_CHARS, Columns
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Recipe, Record, to_table
from firedamp.traffic.recipes import TICKET_TOKENS, most_reasoning_tokens

_SPARE_TOKENS = 8  # of the context, for the error in our lengths
CHARS_A_TOKEN, _MOST_CHARS_A_TOKEN = 3, 6


class ReasoningBudget:
    """What one driver adds to the run's allowance for reasoning. What a length needs, all longer ones get too."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._most_added = max(0, most_reasoning_tokens(manifest) - manifest.reasoning_allowance)
        self._added: dict[int, int] = {}  # by the bit length of a prompt's tokens

    def grown(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with as much more output as its length has needed, and as the context can hold."""
        if not self._added or recipe.output_tokens < TICKET_TOKENS:
            return recipe
        context = self._manifest.target.context_tokens or math.inf
        spare = context - recipe.prompt_tokens - recipe.output_tokens - _SPARE_TOKENS
        size = recipe.prompt_tokens.bit_length()
        added = min(spare, max((tokens for at, tokens in self._added.items() if at <= size), default=0))
        return replace(recipe, output_tokens=recipe.output_tokens + int(added)) if added > 0 else recipe

    def should_ask_again(self, sent: Recipe, record: Record) -> bool:
        """Doubles a budget that reasoning used up, and says whether the request can now be given more than it had."""
        # The first probes set their own budgets, and a reuse audit only times the first token.
        if sent.role == "probe" or sent.arm or not self._ran_out(record):
            return False
        size = sent.prompt_tokens.bit_length()
        doubled = min(self._most_added, 2 * record.output_tokens - sent.output_tokens)
        self._added[size] = max(doubled, self._added.get(size, 0))
        return self.grown(sent).output_tokens > record.output_tokens

    def _ran_out(self, record: Record) -> bool:
        has_codes = record.own_code and record.answer_chars and (record.needle_found or record.needle_block is None)
        if has_codes or not record.finish_reason or record.answer_chars >= NEEDLE_CHARS:
            return False  # which spares nearly every request the cost of a table
        return bool(Columns(to_table([record]), self._manifest).out_of_room[0])


def reasoning_tokens(record: Record) -> int:
    """Estimates what the model spent before it answered, erring high."""
    hidden = (record.server_output_tokens or record.output_tokens) - record.answer_chars // _MOST_CHARS_A_TOKEN
    return record.server_reasoning_tokens or min(hidden, record.reasoning_chars // CHARS_A_TOKEN or hidden)
