"""Collects what a dialect reads from one reply's events: its text, usage and ending, in no API's shape."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Literal

from msgspec import Struct

from firedamp.wire.refusals import Cause
from firedamp.wire.values import as_count, as_json_text, as_name, load_object, text_in, well_formed

TextKind = Literal["content", "reasoning", "tool_text"]
UsageKind = Literal["prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"]
FAILED_FINISHES: dict[str | None, Cause] = {
    "abort": "abort",
    "aborted": "abort",
    "cancelled": "abort",  # TensorRT-LLM
    "canceled": "abort",
    "timeout": "abort",  # TensorRT-LLM
    "error": "server",
    "ERROR": "server",  # Cohere
    "network_error": "server",  # Zhipu
    "insufficient_system_resource": "server",  # DeepSeek. It cuts an answer off, which is no honest shedding.
}

_THINK, _END_THINK = "<think>", "</think>"
_TAG_PIECES = 16  # a tag may come a character at a time, with blank lines


class Call(Struct):
    """A tool call, as a client would piece it together."""

    name: str = ""
    arguments: str = ""  # which should be JSON


class Transcript:
    def __init__(self) -> None:
        self._texts: dict[TextKind, defaultdict[Hashable, list[str]]] = {
            "content": defaultdict(list),
            "reasoning": defaultdict(list),
            "tool_text": defaultdict(list),
        }
        self.latest: list[str] = []  # the pieces of the text that was last added to
        self._latest_kind: TextKind | None = None
        self.chars = 0
        self.chunks = 0  # pieces of text; several from one delta count once
        self.calls: dict[Hashable, Call] = {}  # in the order in which they began
        self.usage: dict[str, int] = {}
        self.pending_counts: dict[str, int] = {}  # a dialect's own, until they add up to `usage`
        self.error: str | None = None  # the part that states the error, of an event that holds much else
        self.finish_reason: str | None = None
        self.request_id: str | None = None
        self.model: str | None = None
        self.replica: str | None = None

    def add_text(self, kind: TextKind, index: Hashable, text: str) -> None:
        """Appends text to that of one choice, block or tool call. They may interleave, and a mark must stay whole."""
        if text:
            self.latest, self._latest_kind = self._texts[kind][index], kind
            self.latest.append(text)
            self.chars += len(text)
            self.chunks += 1

    def add_call(self, index: Hashable, name: object, arguments: object) -> None:
        """Appends to one call's name and arguments, as one chunk. Some servers repeat the name with each piece."""
        call, chunks = self.calls.get(index) or Call(), self.chunks
        name, pieces = "" if name == call.name else text_in(name), as_json_text(arguments)
        if name or pieces:
            self.add_text("tool_text", (index, "name"), name)
            self.add_text("tool_text", (index, "arguments"), pieces)
            self.calls[index], self.chunks = Call(call.name + name, call.arguments + pieces), chunks + 1

    def restate_call(self, index: Hashable, arguments: str) -> None:
        """Takes a second version of a call's arguments. A client may use either, so a broken one is kept."""
        first, second = (
            load_object(text.encode(errors="replace")) for text in (self.calls[index].arguments, arguments)
        )
        if first != second and arguments not in self.run_together("tool_text"):
            self._texts["tool_text"][index, "again"].append(arguments)
            self.chars += len(arguments)
        if first is not None and first != second:
            self.calls[index].arguments = arguments

    def added_only_content(self, chars: int) -> bool:
        """Whether the last so many characters were one piece of content."""
        return self._latest_kind == "content" and len(self.latest[-1]) == chars

    def has_answer(self, opens_in_reasoning: bool) -> bool:
        """Whether any text has come that is not reasoning, which an engine with no parser leaves in `<think>`.

        It is asked after each chunk until it holds, so the latest pieces suffice.
        """
        if self._texts["tool_text"]:
            return True
        for pieces in self._texts["content"].values():
            opening = "".join(pieces[:_TAG_PIECES]).lstrip()[: len(_THINK)]
            if opens_in_reasoning or _THINK.startswith(opening):
                if "".join(pieces[-_TAG_PIECES:]).partition(_END_THINK)[2].strip():
                    return True
            else:
                return True
        return False

    def run_together(self, kind: TextKind) -> str:
        return "".join(map("".join, self._texts[kind].values()))

    def choices(self) -> list[str]:
        """Returns the content of each choice or block, if there are several."""
        contents = self._texts["content"].values()
        return [well_formed("".join(pieces)) for pieces in contents] if len(contents) > 1 else []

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
