"""Cuts bytes into server-sent events. Unlike a browser, it keeps the lines that it doesn't know."""

from typing import Literal

Kind = Literal["data", "error", "junk"]
Frame = tuple[Kind, bytes]


class Framer:
    def __init__(self) -> None:
        self._partial: list[bytes] = []  # Joined once, so that a long line costs linear time.
        self._after_cr = False
        self._data: list[bytes] = []
        self._kind: Kind = "data"

    def feed(self, data: bytes) -> list[Frame]:
        """The frames that these bytes complete."""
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
        if rest is not None:
            self._partial.append(rest)
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif line:
                self._other_field(line, frames)
            elif self._data or self._kind == "error":
                frames.append((self._kind, b"\n".join(self._data)))
                self._data.clear()
                self._kind = "data"
        return frames

    def flush(self) -> list[Frame]:
        """What is left when the body stops short of a blank line."""
        return self.feed(b"\n\n")

    def _other_field(self, line: bytes, frames: list[Frame]) -> None:
        name, _, value = line.partition(b":")
        if name == b"event":
            self._kind = "error" if value.strip() == b"error" else "data"
        elif name == b"error":  # Older llama.cpp builds invented this field.
            frames.append(("error", value.strip()))
        elif name not in (b"", b"id", b"retry", b"data"):
            frames.append(("junk", line))
