"""Cuts bytes into server-sent events. Unlike a browser, it keeps the lines that it doesn't know."""

from typing import Literal

Kind = Literal["data", "error", "junk"]
Frame = tuple[Kind, bytes]

_LF, _CR = b"\n\r"


class Framer:
    def __init__(self) -> None:
        self._partial: list[bytes] = []  # Joined once, so that a long line costs linear time.
        self._after_cr = False
        self._data: list[bytes] = []
        self._kind: Kind = "data"
        self.lines = 0  # so far, of any kind
        self._partial_bytes = self._data_bytes = 0

    @property
    def held_bytes(self) -> int:
        """The size of the line and the event that have yet to end."""
        return self._partial_bytes + self._data_bytes

    @property
    def is_idle(self) -> bool:
        """Whether it stands between two events."""
        return not (self._partial or self._data or self._after_cr) and self._kind == "data"

    def feed(self, data: bytes) -> list[Frame]:
        """Returns the frames that these bytes complete."""
        is_one_event = data[:6] == b"data: " and data.find(b"\n") == len(data) - 2 and data[-1] == _LF
        if is_one_event and not (self._partial or self._data or _CR in data) and self._kind == "data":
            # Nearly every read of a stream is like this, and splitting it into lines costs more.
            self.lines += 2
            self._after_cr = False
            return [("data", data[6:-2])]
        frames: list[Frame] = []
        if not data:
            return frames
        lines = data.splitlines()
        if self._after_cr and data.startswith(b"\n"):
            del lines[0]
        self._after_cr = data.endswith(b"\r")
        rest = None if data.endswith((b"\n", b"\r")) else lines.pop()
        if self._partial and lines:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
            self._partial_bytes = 0
        if rest is not None:
            self._partial.append(rest)
            self._partial_bytes += len(rest)
        self.lines += len(lines)
        for line in lines:
            if line.startswith(b"data:"):
                value = line[5:].removeprefix(b" ")
                if self._data and self._runs_together(value):
                    frames.append(("data", self._data.pop()))
                    self._data_bytes = 0
                self._data.append(value)
                self._data_bytes += len(line)
            elif line:
                self._other_field(line, frames)
            elif self._data or self._kind == "error":
                frames.append((self._kind, b"\n".join(self._data)))
                self._data.clear()
                self._data_bytes = 0
                self._kind = "data"
        return frames

    def flush(self) -> list[Frame]:
        """Returns the frames that are left when the body stops short of a blank line."""
        return self.feed(b"\n\n")

    def _runs_together(self, value: bytes) -> bool:
        """Whether this line opens an event with no blank line before it. In JSON, `{` never follows `}`."""
        last = self._data[0]
        return self._kind == "data" and len(self._data) == 1 and (last[:1], last[-1:], value[:1]) == (b"{", b"}", b"{")

    def _other_field(self, line: bytes, frames: list[Frame]) -> None:
        name, _, value = line.partition(b":")
        if name == b"event":
            self._kind = "error" if value.strip() == b"error" else "data"
        elif name == b"error":  # Older llama.cpp builds invented this field.
            frames.append(("error", value.strip()))
        elif name not in (b"", b"id", b"retry", b"data"):
            frames.append(("junk", line))
