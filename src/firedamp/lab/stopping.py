"""Stop strings: an answer ends just before the first one that it would contain."""

from collections.abc import Iterator, Sequence

from firedamp.lab.apis.api import Output
from firedamp.lab.reply import Channel

Sampled = Iterator[tuple[Channel, bytes]]


def until_stop(tokens: Sampled, stops: Sequence[str], output: Output) -> Sampled:
    """Passes tokens on until their content holds a stop string, which it notes in the output.

    Tokens that may be the start of one are held back, so that no part of it is ever sent.
    """
    wanted = [stop.encode() for stop in stops if stop]
    held: list[bytes] = []
    for channel, token in tokens:
        if channel != "content":
            yield from _content(held)
            held = []
            yield channel, token
            continue
        held.append(token)
        text = b"".join(held)
        if found := [(text.index(stop), stop) for stop in wanted if stop in text]:
            start, stop = min(found)
            output.matched_stop = stop.decode()
            yield from _content(_head(held, start))
            return
        undecided_bytes = _undecided_bytes(text, wanted)
        while held and sum(map(len, held[1:])) >= undecided_bytes:
            yield "content", held.pop(0)
    yield from _content(held)


def _undecided_bytes(text: bytes, stops: list[bytes]) -> int:
    """The length of the longest end of the text that a stop string starts with."""
    ends = (text[start:] for start in range(len(text)))
    return next((len(end) for end in ends if any(stop.startswith(end) for stop in stops)), 0)


def _content(tokens: list[bytes]) -> Sampled:
    return (("content", token) for token in tokens)


def _head(tokens: list[bytes], size_bytes: int) -> list[bytes]:
    kept = []
    for token in tokens:
        if size_bytes > 0:
            kept.append(token[:size_bytes])
        size_bytes -= len(token)
    return kept
