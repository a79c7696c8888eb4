"""The blocks of generator 1, so that the prompts of stored runs still rebuild. A long one repeats 128 blocks."""

import functools
from collections.abc import Iterator

from firedamp.traffic.draws import draws, shuffled
from firedamp.traffic.prompt_model import NEWLINE

_SENTENCES = (
    "We checked the {} and found a {} inside.",
    "Later that morning the {} was moved to the back room.",
    "Nobody could say why the {} was late.",
    "She put the {} next to the old {}.",
    "The {} needs a new {} before winter.",
)
_BLOCKS = 128


@functools.lru_cache(maxsize=2048)
def _fillers(nonce: str, owner: str, dye: tuple[str, ...]) -> list[bytes]:
    source = draws(nonce, "blocks", owner)
    sentences = (" ".join(shuffled(_SENTENCES, source)).format(*shuffled(dye, source)) for _ in range(_BLOCKS))
    return [text.encode() + NEWLINE for text in sentences]


def repeated_blocks(nonce: str, owner: str, dye: list[str], document: int, code: str, count: int) -> Iterator[bytes]:
    fillers, turn = _fillers(nonce, owner, tuple(dye)), document // 2 % _BLOCKS
    blocks = [f"The reference code is {code}. ".encode() + filler for filler in fillers[turn:] + fillers[:turn]]
    yield from [b"".join(blocks)] * (count // _BLOCKS)
    yield b"".join(blocks[: count % _BLOCKS])
