"""Works out how much of a reply is read, from what its request asked for.

CPU follows the bytes and lines that are read, and memory follows the bytes that are held, so each has a limit. They
also grow with the time since the send, since keep-alives may come for as long as a prefill lasts.
"""

from collections.abc import Mapping
from typing import NamedTuple

_KEEP_ALIVE_BYTES_PER_S = 2**16
_KEEP_ALIVE_LINES_PER_S = 400
_KEEP_ALIVE_HELD_BYTES_PER_S = 2**10  # a ping that is an event of an unknown kind is held

# A gateway may send a character at a time, each in an event of several lines with all its own fields.
_CHUNKS_PER_TOKEN, _SPARE_CHUNKS = 8, 256
_BYTES_PER_CHUNK, _LINES_PER_CHUNK = 2**10, 8
_HELD_BYTES_PER_TOKEN = 2**9
_SPARE_HELD_BYTES = 3 * 2**19  # one event of over a megabyte is still read whole
_BYTES_PER_LOGPROB = 2**9  # indented, with the token's bytes as a list
_QUOTES = 3  # an error may quote the request twice, and escape it again
_BYTES_PER_QUOTED_LINE = 32
_UNSIZED_BYTES = 32 * 2**20
_LOGPROB_FIELDS = ("logprobs", "top_logprobs", "n_probs")


class ReplyLimits(NamedTuple):
    chunks: float  # deltas that hold text
    read_bytes: int
    lines: float
    held_bytes: int  # the text, what was not understood, and the event or document that has yet to end
    keep_alives: bool = False  # whether the limits grow with time

    def after(self, seconds: float) -> "ReplyLimits":
        """Returns the limits that hold so many seconds after the send."""
        if not self.keep_alives:
            return self
        return ReplyLimits(
            self.chunks,
            self.read_bytes + int(_KEEP_ALIVE_BYTES_PER_S * seconds),
            self.lines + _KEEP_ALIVE_LINES_PER_S * seconds,
            self.held_bytes + int(_KEEP_ALIVE_HELD_BYTES_PER_S * seconds),
        )


class ReplyExtras(NamedTuple):
    """What the user's own body fields add to each reply."""

    choices: int = 1
    logprobs: int = 0  # for each token of the output
    prompt_logprobs: int = 0  # for each token of the prompt
    unsized: bool = False  # something whose size only the engine knows, such as hidden states


def extras_of(body: Mapping[str, object]) -> ReplyExtras:
    stated = {name: body[name] for name in ("n", "prompt_logprobs", *_LOGPROB_FIELDS) if body.get(name) is not None}
    counts = {name: value for name, value in stated.items() if isinstance(value, int) and value >= 0}
    logprobs = max((1 + counts[name] for name in _LOGPROB_FIELDS if counts.get(name, False) is not False), default=0)
    prompt_logprobs = 1 + counts["prompt_logprobs"] if "prompt_logprobs" in counts else 0
    return ReplyExtras(
        choices=max(1, counts.get("n", 1)),
        logprobs=logprobs,
        prompt_logprobs=max(prompt_logprobs, logprobs if body.get("echo") else 0),
        unsized=len(counts) < len(stated) or any(name.startswith("return_") and body[name] for name in body),
    )


def reply_limits(output_tokens: int, prompt_tokens: int, request_bytes: int, extras: ReplyExtras) -> ReplyLimits:
    tokens = output_tokens * extras.choices
    chunks = _CHUNKS_PER_TOKEN * tokens + _SPARE_CHUNKS
    logprobs = tokens * extras.logprobs + prompt_tokens * extras.choices * extras.prompt_logprobs
    quoted_bytes = _QUOTES * request_bytes * extras.choices
    other_bytes = _SPARE_HELD_BYTES + quoted_bytes + _BYTES_PER_LOGPROB * logprobs
    if extras.unsized:
        other_bytes += _UNSIZED_BYTES
    return ReplyLimits(
        chunks=chunks,
        read_bytes=_BYTES_PER_CHUNK * chunks + other_bytes,
        lines=_LINES_PER_CHUNK * chunks + quoted_bytes // _BYTES_PER_QUOTED_LINE,
        held_bytes=_HELD_BYTES_PER_TOKEN * tokens + other_bytes,
        keep_alives=True,
    )
