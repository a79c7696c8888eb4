"""Reads the events of a stream that differ only in their text, which are most, without parsing the rest again."""

from itertools import repeat
from operator import and_, itemgetter
from typing import NamedTuple

import msgspec

_decode_text = msgspec.json.Decoder(str).decode


class EventShape(NamedTuple):
    """An event's bytes before and after the JSON string that is its text."""

    before: bytes
    after: bytes

    def text_in(self, data: bytes) -> str:
        """Returns the text, if these bytes are one whole event of this shape."""
        if not (data.startswith(self.before) and data.endswith(self.after)):
            return ""
        try:
            quoted = data[len(self.before) : -len(self.after)]
            return _decode_text(quoted) if quoted[:1] == quoted[-1:] == b'"' else ""
        except (msgspec.DecodeError, ValueError):
            return ""

    def texts_in(self, events: list[bytes]) -> list[str]:
        """Returns the texts of the first events, as far as `text_in` would give one. No loop of it is Python's."""
        opens = map(bytes.startswith, events, repeat(self.before + b'"'))
        closes = map(bytes.endswith, events, repeat(b'"' + self.after))
        alike = events[: [*map(and_, opens, closes), False].index(False)]
        try:
            texts = list(map(_decode_text, map(itemgetter(slice(len(self.before), -len(self.after))), alike)))
        except (msgspec.DecodeError, ValueError):
            return []
        return texts[: [*texts, ""].index("")]


def shape_of(event: bytes, text: str) -> EventShape | None:
    """Takes a framed event that held this text and no other. With no escapes in it, only one string can be that."""
    before, quoted, after = event.partition(b'"%s"' % text.encode(errors="replace"))
    is_a_value = before.rstrip().endswith(b":") and after.lstrip()[:1] in (b",", b"}")
    return EventShape(before, after) if is_a_value and quoted not in after and b"\\" not in event else None
