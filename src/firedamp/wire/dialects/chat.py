"""The dialect of OpenAI's chat completions API."""

from firedamp.traffic.prompt_model import Chunk, Prompt
from firedamp.wire import openai_events
from firedamp.wire.dialect import Body, Dialect, RequestOptions, json_body, register_dialect

OPTIONAL_FIELDS: tuple[str, ...] = ("stream_options", "temperature", "max_tokens")


def openai_fields(prompt: Prompt, options: RequestOptions) -> dict[str, object]:
    """Returns every field of a body but the one that holds the prompt's text."""
    fields: dict[str, object] = {"model": options.model, "max_tokens": options.output_tokens}
    fields["temperature"], fields["stream"] = options.temperature, options.stream
    if options.stream:
        fields["stream_options"] = {"include_usage": True}
    if "max_tokens" in options.omitted:
        fields["max_completion_tokens"] = options.output_tokens
    for name in options.omitted:
        fields.pop(name, None)
    fields.update(options.extra)
    fields.pop("messages", None)
    if prompt.tools:
        fields["tools"] = [{"type": "function", "function": tool} for tool in prompt.tools]
    return fields


class Chat(Dialect):
    name = "chat"
    path = "/v1/chat/completions"
    optional_fields = OPTIONAL_FIELDS
    takes_tools = True
    read_event = staticmethod(openai_events.read_event)

    def body(self, prompt: Prompt, options: RequestOptions) -> Body:
        chunks: list[Chunk] = []
        for message in prompt.messages:
            chunks.append(b'%s{"role":"%s","content":"' % (b'"},' if chunks else b"[", message.role.encode()))
            for part in message.parts:
                chunks += part.chunks
        chunks.append(b'"}]')
        return json_body(openai_fields(prompt, options), b"messages", chunks)


register_dialect(Chat())
