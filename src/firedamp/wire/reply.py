"""Turns the bytes of a reply into facts. It does no I/O, reads no clock, and never raises.

The first bytes decide whether a body is one JSON document or a stream, because servers mislabel both. Whatever cannot
be understood is kept in `error`, which is searched for marks like any other text. So text in `error` does not mean
that the request was refused: only `refusal` does.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from datetime import datetime

import msgspec

from firedamp.wire.dialect import Dialect
from firedamp.wire.gaps import Gaps, gaps_between
from firedamp.wire.refusals import Cause, Refuser, classify, refused_by, retry_after_s
from firedamp.wire.repeats import EventShape, shape_of
from firedamp.wire.replicas import replica_in, says_cache_hit
from firedamp.wire.reply_limits import ReplyLimits
from firedamp.wire.sse import Framer, Kind
from firedamp.wire.transcript import FAILED_FINISHES, Call, Transcript
from firedamp.wire.values import as_name, well_formed

DEFAULT_LIMITS = ReplyLimits(chunks=math.inf, read_bytes=32 * 2**20, lines=math.inf, held_bytes=32 * 2**20)

_CHECK_EVERY_BYTES = 2**12
_FRAMING, _MOST_MISSES = len("data: \n\n"), 4
_BYTES_PER_ERROR = 64  # that holding one costs, beside its text
_PADDING = b"\xef\xbb\xbf \t\r\n"  # A byte order mark, and the blanks that gateways send to keep a request alive.
_ID_HEADERS = ("x-request-id", "x-dynamo-request-id", "x-generation-id", "request-id")
_ERROR_OPENING = re.compile(rb"""\s*\{\s*["']error["']\s*:\s*(\{|["']\w)""")
_RUN_TOGETHER = re.compile(rb"\{.*\}\r?\n")  # Events with no blank line between them.
_BUDGET_SPENT = "max_tokens or model output limit was reached"  # OpenAI's 400, when reasoning leaves no room
_JSON_ESCAPE = re.compile(r'\\(?:["\\/nrt]|u[0-9a-fA-F]{4})')


class Reply(msgspec.Struct):
    """The facts of one reply. Times count from the send."""

    status: int | None = None
    content: str = ""
    reasoning: str = ""
    tool_text: str = ""
    calls: list[Call] = []
    choices: list[str] = []  # The parts of `content`, where there are several.
    error: str = ""  # Error bodies, transport errors and whatever was not understood, with JSON escapes undone.
    finish_reason: str | None = None
    refusal: Cause | None = None
    refused_by: Refuser | None = None
    retry_after_s: float | None = None
    server_request_id: str | None = None
    model: str | None = None
    replica: str | None = None
    replayed: bool = False  # A gateway says that it came from its cache.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    first_token_s: float | None = None
    last_token_s: float | None = None
    first_answer_s: float | None = None  # Of the first token that is not reasoning.
    gaps: Gaps | None = None
    chunks: int = 0  # Deltas that held text.
    spent_unseen: bool = False  # An error says that the output budget was used up, and no text came.
    oversize: bool = False  # The body went on beyond its limits, and we stopped reading.


class ReplyParser:
    def __init__(
        self,
        dialect: Dialect,
        limits: ReplyLimits = DEFAULT_LIMITS,
        on_first_token: Callable[[], object] = lambda: None,
    ) -> None:
        self.dialect = dialect
        self.limits = limits  # may be set until it is fed
        self.replica_header: str | None = None  # likewise
        self.opens_in_reasoning = False  # likewise: the chat template opens `<think>`
        self._on_first_token = on_first_token
        self._reply = Reply()
        self._transcript = Transcript()
        self._framer: Framer | None = None
        self._document: list[bytes] = []
        self._read_bytes = self._held_bytes = 0
        self._unchecked_bytes = 0  # that may be read before the limits are next checked
        self._fed_at_s: float | None = None
        self._fed_since_s: float | None = None
        self._times_s: list[float] = []  # of each chunk
        self._since_s: dict[int, float] = {}  # by chunk, for those that were read late
        self._shape: EventShape | None = None  # of the last event, if it held only a piece of the answer
        self._misses = 0  # shapes on end that no next event had, as where each is numbered
        self._header_id: str | None = None
        self._errors: list[bytes] = []
        self._stated_error: bytes | None = None
        self._broken_by: str | None = None

    @property
    def answering(self) -> bool:
        """Whether a first token has come."""
        return self._reply.first_token_s is not None

    @property
    def chunks(self) -> int:
        return self._reply.chunks

    @property
    def has_enough(self) -> bool:
        """Whether the reply has gone on for too long, and should be cut."""
        return self._reply.oversize or self._reply.chunks > self.limits.chunks

    def start(self, status: int, headers: Mapping[str, str], now: datetime | None = None) -> None:
        self._reply.status = status
        named = {name.lower(): value for name, value in headers.items()}
        self._header_id = next((as_name(named[name]) for name in _ID_HEADERS if named.get(name)), None)
        self._reply.replica, self._reply.replayed = replica_in(named, self.replica_header), says_cache_hit(named)
        if "retry-after-ms" in named and (wait_ms := retry_after_s(named["retry-after-ms"], "", None)) is not None:
            self._reply.retry_after_s = wait_ms / 1000
        elif "retry-after" in named:
            self._reply.retry_after_s = retry_after_s(named["retry-after"], named.get("date", ""), now)

    def feed(self, data: bytes, at_s: float, since_s: float | None = None) -> None:
        """Takes bytes of the body. With `since_s`, they are only known to have come between the two times."""
        if len(data) > self._unchecked_bytes:
            self._feed_in_slices(data, at_s, since_s)
            return
        self._unchecked_bytes -= len(data)
        self._fed_at_s, self._fed_since_s = at_s, since_s
        if self._shape and since_s is None and (text := self._shape.text_in(data)):
            self._take_repeats([text], [at_s])
            return
        if self._framer is None:
            if not self._document:
                data = data.lstrip(_PADDING)
            if self._document or data.startswith(b"{"):
                self._document.append(data)
                self._held_bytes += len(data)
            elif data:
                self._framer = Framer()
        if self._framer is not None:
            self._feed_stream(self._framer, data, at_s)

    def feed_each(self, pieces: list[bytes], times_s: list[float]) -> None:
        """Does as `feed` would with each piece, far faster where they are events of one shape."""
        done, tries = 0, _MOST_MISSES
        while done < len(pieces):
            if tries and self._shape and not self._reply.oversize:
                tries -= 1
                done += self._feed_repeats(self._shape, pieces[done:], times_s[done:])
            if done < len(pieces):
                self.feed(pieces[done], times_s[done])
                done += 1

    def _feed_repeats(self, shape: EventShape, pieces: list[bytes], times_s: list[float]) -> int:
        """Returns how many of the first pieces it took."""
        texts = shape.texts_in(pieces)
        size = sum(map(len, pieces[: len(texts)]))
        if not texts or size > self._room_bytes(times_s[0]):
            return 0
        self._read_bytes += size
        self._fed_at_s, self._fed_since_s = times_s[len(texts) - 1], None
        self._take_repeats(texts, times_s[: len(texts)])
        return len(texts)

    def _feed_stream(self, framer: Framer, data: bytes, at_s: float) -> None:
        transcript, was_idle = self._transcript, framer.is_idle
        chars, errors, frames = transcript.chars, len(self._errors), framer.feed(data)
        for kind, payload in frames:
            self._take(kind, payload, at_s)
        self._shape = None
        is_one_event = was_idle and framer.is_idle and len(frames) == 1 and len(data) == len(frames[0][1]) + _FRAMING
        is_plain = is_one_event and errors == len(self._errors) and self._reply.first_answer_s is not None
        if is_plain and self._misses < _MOST_MISSES and transcript.added_only_content(transcript.chars - chars):
            self._shape, self._misses = shape_of(data, transcript.latest[-1]), self._misses + 1

    def _take_repeats(self, texts: list[str], times_s: list[float]) -> None:
        assert self._framer
        transcript, reply = self._transcript, self._reply
        transcript.latest.extend(texts)
        transcript.chars += sum(map(len, texts))
        reply.chunks = transcript.chunks = transcript.chunks + len(texts)
        reply.last_token_s, self._misses = times_s[-1], 0
        self._framer.lines += 2 * len(texts)
        self._times_s += times_s

    def _feed_in_slices(self, data: bytes, at_s: float, since_s: float | None) -> None:
        """Checks the limits every few kilobytes, since one read may hold a hundred thousand lines."""
        start = 0
        if len(data) < _CHECK_EVERY_BYTES:  # the check is made early, so that one event stays one piece
            self._read_bytes, self._unchecked_bytes = self._read_bytes - self._unchecked_bytes, 0
        while start < len(data) and not self._reply.oversize:
            if not self._unchecked_bytes:
                self._unchecked_bytes = min(_CHECK_EVERY_BYTES, self._room_bytes(at_s))
                self._read_bytes += self._unchecked_bytes
                self._reply.oversize = not self._unchecked_bytes
            if piece := data[start : start + self._unchecked_bytes]:
                start += len(piece)
                self.feed(piece, at_s, since_s)

    def _room_bytes(self, at_s: float) -> int:
        limits, framer = self.limits.after(at_s), self._framer
        held_bytes = self._held_bytes + self._transcript.chars + (framer.held_bytes if framer else 0)
        if held_bytes >= limits.held_bytes or (framer and framer.lines >= limits.lines):
            return 0
        return max(0, limits.read_bytes - self._read_bytes)

    def fail(self, error: str) -> None:
        """Notes that the connection broke."""
        self._broken_by = error

    def finish(self, at_s: float) -> Reply:
        """Ends the reply wherever it has got to, keeping a half-received event too."""
        # Text that waited for the end of the body came with the last bytes, however much later we gave up.
        ended_at_s = at_s if self._fed_at_s is None else self._fed_at_s
        if self._framer is not None:
            for kind, payload in self._framer.flush():
                self._take(kind, payload, ended_at_s)
        elif self._document:
            self._take("data", b"".join(self._document).rstrip(), ended_at_s)
            self._document.clear()
        errors = [*filter(None, [self._transcript.error]), *map(_readable, self._errors)]
        if self._broken_by:
            errors.append(self._broken_by)
        error = well_formed("\n".join(errors))
        transcript, refusal = self._transcript, self._refusal(error)
        if refusal == "request" and _BUDGET_SPENT in error:  # The model ran, so nothing was refused.
            transcript.set_finish_reason("length")
            refusal, self._reply.spent_unseen = FAILED_FINISHES.get(transcript.finish_reason), not transcript.chunks
        return msgspec.structs.replace(
            self._reply,
            **transcript.texts(),
            **transcript.usage,
            calls=[Call(well_formed(call.name), well_formed(call.arguments)) for call in transcript.calls.values()],
            choices=transcript.choices(),
            gaps=gaps_between(self._times_s, self._since_s),
            finish_reason=transcript.finish_reason,
            model=transcript.model,
            replica=self._reply.replica or transcript.replica,
            error=error,
            refusal=refusal,
            refused_by=self._refuser(refusal, error),
            server_request_id=transcript.request_id or self._header_id,
        )

    def _take(self, kind: Kind, payload: bytes, at_s: float) -> None:
        if kind == "junk":
            self._keep_error(payload)
            return
        status, reply = self.dialect.read_event(payload, self._transcript), self._reply
        if (chunks := self._transcript.chunks) > reply.chunks:
            reply.chunks, reply.last_token_s = chunks, at_s
            if self._fed_since_s is not None:
                self._since_s[len(self._times_s)] = self._fed_since_s
            self._times_s.append(at_s)
            if reply.first_answer_s is None and self._transcript.has_answer(self.opens_in_reasoning):
                reply.first_answer_s = at_s
            if reply.first_token_s is None:
                reply.first_token_s = at_s
                self._on_first_token()
        if kind == "data" and (status == "understood" or payload.strip() in (b"[DONE]", b"")):
            return
        if kind == "data" and status == "not_json" and _RUN_TOGETHER.match(payload):
            for line in payload.splitlines():
                self._take(kind, line, at_s)
            return
        self._keep_error(payload)
        if "error" in (kind, status) or (status == "not_json" and _ERROR_OPENING.match(payload)):
            self._stated_error = self._stated_error or payload

    def _keep_error(self, payload: bytes) -> None:
        self._errors.append(payload)
        self._held_bytes += len(payload) + _BYTES_PER_ERROR

    def _refusal(self, error: str) -> Cause | None:
        status, finish_reason = self._reply.status, self._transcript.finish_reason
        if status is not None and not 200 <= status < 300:
            return classify(status, error)
        if self._stated_error is not None:
            return classify(200, self._transcript.error or _readable(self._stated_error))
        if finish_reason is None and self._broken_by is not None:
            return "transport"
        return FAILED_FINISHES.get(finish_reason)

    def _refuser(self, refusal: Cause | None, error: str) -> Refuser | None:
        if refusal in (None, "transport"):
            return None
        aborted = FAILED_FINISHES.get(self._transcript.finish_reason) == "abort"
        return "engine" if aborted else refused_by(self._reply.status or 200, error)


def _readable(data: bytes) -> str:
    """Undoes JSON escapes even in broken JSON, or the n of an escaped line break would stick to a mark after it."""
    return _JSON_ESCAPE.sub(lambda escape: _unescaped(escape[0]), data.decode(errors="replace"))


@functools.lru_cache(256)
def _unescaped(escape: str) -> str:
    return str(json.loads(f'"{escape}"'))
