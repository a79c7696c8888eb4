"""Collects what a dialect reads from one reply's events: its text, usage and ending, in no API's shape."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Literal

from firedamp.wire.refusals import Cause
from firedamp.wire.values import as_count, as_name, well_formed

TextKind = Literal["content", "reasoning", "tool_text"]
UsageKind = Literal["prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"]
FAILED_FINISHES: dict[str | None, Cause] = {"abort": "abort", "error": "server"}


class Transcript:
    def __init__(self) -> None:
        self._texts: dict[TextKind, defaultdict[Hashable, list[str]]] = {
            "content": defaultdict(list),
            "reasoning": defaultdict(list),
            "tool_text": defaultdict(list),
        }
        self.chars = 0
        self.chunks = 0  # pieces of text; several from one delta count once
        self.usage: dict[str, int] = {}
        self.finish_reason: str | None = None
        self.request_id: str | None = None
        self.model: str | None = None

    def add_text(self, kind: TextKind, index: Hashable, text: str) -> None:
        """Appends text to that of one choice, block or tool call. They may interleave, and a mark must stay whole."""
        if text:
            self._texts[kind][index].append(text)
            self.chars += len(text)
            self.chunks += 1

    def set_usage(self, kind: UsageKind, tokens: object) -> None:
        """Replaces a count of tokens, if `tokens` is a valid one. The prompt's count includes its cached tokens."""
        if (count := as_count(tokens)) is not None:
            self.usage[kind] = count

    def set_finish_reason(self, reason: object) -> None:
        """Notes why the reply ended: "length" for a spent budget, "abort" or "error" for a failure, or any other."""
        if self.finish_reason not in FAILED_FINISHES:
            self.finish_reason = as_name(reason)

    def identify(self, request_id: object, model: object) -> None:
        """Keeps the first id and the first model name that the server gives."""
        self.request_id = self.request_id or as_name(request_id)
        self.model = self.model or as_name(model)

    def texts(self) -> dict[str, str]:
        """Returns the text of each kind, with a line break between indices."""
        return {kind: well_formed("\n".join(map("".join, parts.values()))) for kind, parts in self._texts.items()}
