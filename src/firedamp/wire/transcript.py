"""Gathers the text of an answer from its deltas."""

from collections import defaultdict

from firedamp.wire.events import Choice, Delta
from firedamp.wire.values import as_count, as_list, dig, text_in, well_formed


class Transcript:
    """Choices and tool calls may interleave, so each is joined apart: a mark split over chunks comes out whole."""

    def __init__(self) -> None:
        self._content: defaultdict[int, list[str]] = defaultdict(list)
        self._reasoning: defaultdict[int, list[str]] = defaultdict(list)
        self._tools: defaultdict[tuple[int, int, str], list[str]] = defaultdict(list)
        self.chars = 0

    def add(self, choice: Choice) -> bool:
        """Keeps the choice's text, and says whether it had any."""
        # A gateway that sends a message beside the delta repeats the answer so far in it.
        for delta in (choice.delta, choice.message):
            if delta is not None and self._add_delta(choice.index, delta):
                return True
        if choice.text:
            self._content[choice.index].append(choice.text)
            self.chars += len(choice.text)
        return bool(choice.text)

    def texts(self) -> tuple[str, str, str]:
        """Content, reasoning and tool text, with a line break between choices and between a tool's parts."""
        content, reasoning, tools = (
            well_formed("\n".join(map("".join, strands.values())))
            for strands in (self._content, self._reasoning, self._tools)
        )
        return content, reasoning, tools

    def _add_delta(self, index: int, delta: Delta) -> bool:
        found = False
        if delta.content or delta.refusal:
            self._content[index].append(text := (delta.content or "") + (delta.refusal or ""))
            self.chars += len(text)
            found = True
        if delta.reasoning:
            self._reasoning[index].append(delta.reasoning)
            self.chars += len(delta.reasoning)
            found = True
        # Some vLLM releases send the same reasoning under both names.
        if delta.reasoning_content and delta.reasoning_content != delta.reasoning:
            self._reasoning[index].append(delta.reasoning_content)
            self.chars += len(delta.reasoning_content)
            found = True
        # Gateways may repeat it under yet other names.
        if (delta.thinking or delta.reasoning_details) and not (delta.reasoning or delta.reasoning_content):
            parts = [dig(part, name) for part in as_list(delta.reasoning_details) for name in ("text", "summary")]
            if other := text_in(parts) or text_in(delta.thinking):
                self._reasoning[index].append(other)
                self.chars += len(other)
                found = True
        if delta.tool_calls or delta.function_call:
            for position, call in enumerate(as_list(delta.tool_calls) + as_list(delta.function_call)):
                found |= self._add_call(index, position, call)
        return found

    def _add_call(self, index: int, position: int, call: object) -> bool:
        number = as_count(dig(call, "index"))
        function = dig(call, "function") or dig(call, "custom") or call
        parts = function if isinstance(function, dict) else {"arguments": function}
        found = False
        for name, value in parts.items():
            if name not in ("id", "type") and (text := text_in(value)):
                self._tools[index, position if number is None else number, name].append(text)
                self.chars += len(name) + len(text)
                found = True
        return found
