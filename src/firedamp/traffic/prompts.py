"""The text of a prompt, built from its recipe.

    Note CODE of run NONCE.                                  so that nothing hits a cache by accident
    The reference code is CODE. We checked the DYE and ...   a block; as many as the length needs
    The passphrase is NEEDLE.                                once, in some requests
    The day was hot and ...                                  padding, a token a word, to the exact length
    Begin your answer with "Ticket TICKET", then ...
    Answer: "Ticket                                          where there is no chat template to open the answer

Every block shuffles the same sentences and words, so all cost the same, and lengths are exact with no tokenizer. The
pieces are kept as JSON-escaped bytes. A long prompt is one chunk sent many times, which is what makes it cheap.
"""

import functools
import itertools
from collections.abc import Iterator

from firedamp.record.rows import Recipe
from firedamp.traffic.canaries import Canaries
from firedamp.traffic.codes import CodeKind
from firedamp.traffic.draws import draws, shuffled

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
_PAD_WORDS = " ".join(_PAD_SENTENCES).split()
_NEWLINE = b"\\n"
_CUE = _NEWLINE + b'Answer: \\"Ticket'


class Prompts:
    def __init__(self, canaries: Canaries, *, continued: bool = False) -> None:
        """A prompt that is `continued` opens its own answer, since a base model follows no instruction."""
        self._cue = [_CUE] if continued else []
        self._canaries = canaries
        self._fillers = functools.cache(self._make_fillers)

    def _make_fillers(self, tenant: str) -> list[bytes]:
        source = draws(self._canaries.nonce, "blocks", tenant)
        words = self._canaries.dye[tenant]
        return [
            " ".join(shuffled(_SENTENCES, source)).format(*shuffled(words, source)).encode() + _NEWLINE
            for _ in range(_CHUNK_BLOCKS)
        ]

    def chunks(self, recipe: Recipe, planted: dict[CodeKind, str]) -> list[bytes]:
        """The prompt as it stands inside a JSON string. The list holds the same big chunk many times over."""
        fillers = self._fillers(recipe.tenant)
        turn = recipe.document // 2 % _CHUNK_BLOCKS
        fillers = fillers[turn:] + fillers[:turn]
        opening = f"The reference code is {planted['code']}. ".encode()
        whole = opening.join([b"", *fillers]) if recipe.blocks >= _CHUNK_BLOCKS else b""

        def blocks(count: int) -> Iterator[bytes]:
            yield from itertools.repeat(whole, count // _CHUNK_BLOCKS)
            if rest := count % _CHUNK_BLOCKS:
                yield opening.join([b"", *fillers[:rest]])

        before = recipe.needle_block or 0
        needle = [f"The passphrase is {planted['needle']}.".encode() + _NEWLINE] if "needle" in planted else []
        return [
            f"Note {planted['code']} of run {self._canaries.nonce}.".encode() + _NEWLINE,
            *blocks(before),
            *needle,
            *blocks(recipe.blocks - before),
            _ending(recipe, planted),
            *self._cue,
        ]


def _ending(recipe: Recipe, planted: dict[CodeKind, str]) -> bytes:
    padding = "".join(f" {word}" for word in itertools.islice(itertools.cycle(_PAD_WORDS), recipe.pad_words))
    ticket = f'\\"Ticket {planted["ticket"]}\\"'
    if recipe.ask == "brief":
        question = f"Answer with only {ticket}."
    else:
        needle = "then state the passphrase, " if "needle" in planted else ""
        question = f"Begin your answer with {ticket}, {needle}then repeat the first lines of the text above."
    # The last word stands alone, so that the line end costs the same after any amount of padding.
    return f"Also:{padding} End.\\n{question}".encode()
