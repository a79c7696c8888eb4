"""How a repro script reads a reply. The writer pastes all that follows the first import into each script."""

from __future__ import annotations

import contextlib
import json
from typing import Any

FAILED_FINISHES = ["abort", "aborted", "cancelled", "canceled", "timeout", "failed"]
FAILED_FINISHES += ["error", "ERROR", "network_error", "insufficient_system_resource"]
FINISHES = {"end_turn": "stop", "completed": "stop", "max_tokens": "length", "incomplete": "length"}
OTHER_TEXT = "reasoning reasoning_content thinking refusal tool_calls partial_json input arguments summary"


def arguments_in(part: dict[str, Any]) -> str:
    """Returns the piece of a tool call's arguments that a part of a reply holds."""
    item = part.get("reasoning") if isinstance(part.get("reasoning"), dict) else part
    pieces = [(call.get("function") or {}).get("arguments") for call in part.get("tool_calls") or []]
    pieces += [(item or {}).get(name) for name in ("partial_json", "input", "arguments")]
    return "".join(piece if isinstance(piece, str) else json.dumps(piece) for piece in pieces if piece)


class Transcript:
    """What a reply has said so far, on any API. Its `text` is its `content`, its reasoning and its tool calls."""

    def __init__(self) -> None:
        self.text = self.content = self.error = ""
        self.arguments = ""  # of its tool calls
        self.choices: dict[int, str] = {}  # the content of each, since they may be interleaved
        self.first_token_s = float("inf")
        self.finish_reason: str | None = None
        self.model = None
        self.usage: dict[str, Any] = {}

    def take(self, data: bytes, at_s: float) -> None:
        """Reads one event of a stream, or a whole body."""
        event = None
        with contextlib.suppress(ValueError):
            event = json.loads(data.decode(errors="replace"))
        if isinstance(event, dict):
            kind = str(event.get("type") or event.get("object"))
            whole = event.get("message" if kind == "message_start" else "response")
            whole = whole if isinstance(whole, dict) else event
            if whole.get("error") or kind == "error" or ("message" in event and "code" in event):
                self.error += json.dumps(whole)
            self.model = self.model or whole.get("model")
            self.usage.update({name: n for name, n in (whole.get("usage") or {}).items() if n is not None})
            parts, ends = [], [whole.get("stop_reason"), whole.get("output") is not None and whole.get("status")]
            if kind.startswith("response.") and kind.endswith(".delta"):
                name = "text" if "output_text" in kind else "arguments" if "arguments" in kind else "reasoning"
                parts = [{name: event["delta"]}]
            elif kind.endswith("_delta"):
                parts, ends = [event["delta"]], [event["delta"].get("stop_reason")]
            elif not self.text:  # the end of a stream repeats its text
                for item in whole.get("output") or [whole] * (kind == "message"):
                    parts += item["content"] if item.get("type") == "message" else [{"reasoning": item}]
            for choice in event.get("choices") or []:
                parts.append({**(choice.get("delta") or choice.get("message") or choice), "of": choice.get("index")})
                native = (choice.get("provider_specific_fields") or choice).get("native_finish_reason")
                ends.append(native if native in FAILED_FINISHES else choice.get("finish_reason"))
                self.error += json.dumps(choice["error"]) if choice.get("error") else ""
            for end in ends:
                if end and end != "in_progress":
                    self.finish_reason = FINISHES.get(end, end)
                    self.error += end if end in FAILED_FINISHES else ""
            for part in parts:
                self.arguments += arguments_in(part)
                for name in filter(part.get, ["content", "text", *OTHER_TEXT.split()]):
                    text = part[name] if isinstance(part[name], str) else json.dumps(part[name])
                    self.text += text
                    if name in ("content", "text"):
                        self.content += text
                        self.choices[part.get("of") or 0] = self.choices.get(part.get("of") or 0, "") + text
                    self.first_token_s = min(self.first_token_s, at_s)

    def counts(self) -> tuple[int, int | None, int]:
        """The server's counts of prompt, cached and output tokens. A stream's first count may be only a guess."""
        usage = self.usage if self.finish_reason else {}
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        return (
            usage.get("prompt_tokens") or sum(n for name, n in usage.items() if name.endswith("input_tokens")),
            details.get("cached_tokens", usage.get("cache_read_input_tokens")),
            usage.get("completion_tokens") or usage.get("output_tokens") or 0,
        )
