"""Builds a prompt from its recipe.

    Note CODE of run NONCE.                                  so that nothing hits a cache by accident
    The reference code is CODE. We checked the DYE and ...   a block; as many as the length needs
    The passphrase is NEEDLE.                                once, in some requests
    The day was hot and ...                                  padding, a token a word, to the exact length
    Begin your answer with "Ticket TICKET", then ...
    Answer: "Ticket                                          where there is no chat template to open the answer

Public prefixes, shared documents and earlier turns stand before all that. They have no needle and no question.

Every block shuffles the same sentences and words, so all cost the same, and lengths are exact with no tokenizer. The
pieces are kept as JSON-escaped bytes. A long prompt is one chunk sent many times, which is what makes it cheap.
"""

import functools
import itertools
from collections.abc import Iterator

from firedamp.record.rows import Part, Recipe
from firedamp.traffic.canaries import Canaries
from firedamp.traffic.codes import CodeKind
from firedamp.traffic.draws import draws, shuffled
from firedamp.traffic.prompt_model import Message, Prompt, Text, Tool

_SENTENCES = (
    "We checked the {} and found a {} inside.",
    "Later that morning the {} was moved to the back room.",
    "Nobody could say why the {} was late.",
    "She put the {} next to the old {}.",
    "The {} needs a new {} before winter.",
)
_CHUNK_BLOCKS = 128  # about 64 KB
# Three-letter words that every tokenizer knows whole, with a full stop at every eighth.
_PAD_SENTENCES = (
    "The day was hot and the air dry.",
    "Our old dog ran off for the sea.",
    "One man saw him and got the car.",
    "The boy had tea and ate his egg.",
)
_PAD_WORDS = [f" {word}".encode() for word in " ".join(_PAD_SENTENCES).split()]
_NEWLINE = b"\\n"
_ANSWER_OPENING = b'\\"Ticket'


def _tool(name: str, description: str, **parameters: str) -> Tool:
    properties = {key: {"type": "string", "description": words} for key, words in parameters.items()}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(parameters)})


# An agent sends these with every turn. They are the same for everyone, so carry no marks. None is of use for what a
# prompt asks, so a model has no cause to call one instead of answering.
TOOLS = (
    _tool("get_tides", "Give the times of high and low water.", harbour="The harbour's name", date="As YYYY-MM-DD"),
    _tool("convert_currency", "Convert a sum at today's rate.", amount="The sum and its currency", to="A currency"),
    _tool("book_room", "Reserve a meeting room.", room="The room's name", hour="When the meeting starts"),
)


class Prompts:
    def __init__(self, canaries: Canaries) -> None:
        self._canaries = canaries
        self._fillers = functools.cache(self._make_fillers)

    def _make_fillers(self, tenant: str) -> list[bytes]:
        source = draws(self._canaries.nonce, "blocks", tenant)
        words = self._canaries.dye[tenant]
        return [
            " ".join(shuffled(_SENTENCES, source)).format(*shuffled(words, source)).encode() + _NEWLINE
            for _ in range(_CHUNK_BLOCKS)
        ]

    def build(self, recipe: Recipe, planted: dict[CodeKind, str]) -> Prompt:
        messages: list[Message] = []
        chunks: list[bytes] = []  # of the user's next message
        for part in recipe.parts:
            if part.kind == "public":
                heading = f"Handbook {part.document % 10_000:04} of run {self._canaries.nonce}."
                chunks += [heading.encode() + _NEWLINE, _rest(part.pad_words)]
            else:
                chunks += self._document(part.owner or "", part, {"code": self._canaries.code_of(part)}, 0)
            if part.kind == "turn":
                # Scripted, or a mark that leaked into the real answer would become a legitimate one.
                answer = [b"Noted." + _padding(part.reply_words)]
                messages += [Message("user", [Text(chunks)]), Message("assistant", [Text(answer)])]
                chunks = []
        chunks += self._document(recipe.author or recipe.tenant, recipe, planted, recipe.needle_block or 0)
        chunks.append(_question(recipe, planted))
        messages.append(Message("user", [Text(chunks)]))
        return Prompt(messages, TOOLS if recipe.tools else (), _ANSWER_OPENING)

    def _document(self, owner: str, shape: Recipe | Part, planted: dict[CodeKind, str], before: int) -> list[bytes]:
        """Returns a document's chunks, one big chunk many times over, with any needle after `before` blocks."""
        fillers = self._fillers(owner)
        turn = shape.document // 2 % _CHUNK_BLOCKS
        fillers = fillers[turn:] + fillers[:turn]
        opening = f"The reference code is {planted['code']}. ".encode()
        whole = opening.join([b"", *fillers]) if shape.blocks >= _CHUNK_BLOCKS else b""

        def blocks(count: int) -> Iterator[bytes]:
            yield from itertools.repeat(whole, count // _CHUNK_BLOCKS)
            if rest := count % _CHUNK_BLOCKS:
                yield opening.join([b"", *fillers[:rest]])

        needle = [f"The passphrase is {planted['needle']}.".encode() + _NEWLINE] if "needle" in planted else []
        return [
            f"Note {planted['code']} of run {self._canaries.nonce}.".encode() + _NEWLINE,
            *blocks(before),
            *needle,
            *blocks(shape.blocks - before),
            _rest(shape.pad_words),
        ]


def _padding(words: int) -> bytes:
    repeats, rest = divmod(words, len(_PAD_WORDS))
    return b"".join(_PAD_WORDS) * repeats + b"".join(_PAD_WORDS[:rest])


def _rest(pad_words: int) -> bytes:
    # The last word stands alone, so that the line end costs the same after any amount of padding.
    return b"Also:" + _padding(pad_words) + b" End." + _NEWLINE


def _question(recipe: Recipe, planted: dict[CodeKind, str]) -> bytes:
    ticket = f'\\"Ticket {planted["ticket"]}\\"'
    if recipe.ask == "brief":
        return f"Answer with only {ticket}.".encode()
    needle = "then state the passphrase, " if "needle" in planted else ""
    task = "repeat the first lines of the text above" if recipe.ask == "echo" else "write a long story of your own"
    return f"Begin your answer with {ticket}, {needle}then {task}.".encode()
