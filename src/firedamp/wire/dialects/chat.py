"""The dialect of OpenAI's chat completions API."""

from firedamp.traffic.prompt_model import Chunk, Message, Prompt
from firedamp.wire import openai_events
from firedamp.wire.dialect import (
    Body,
    Dialect,
    RequestOptions,
    json_array,
    json_body,
    register_dialect,
    stated,
    with_images,
    with_text,
)

OPTIONAL_FIELDS: tuple[str, ...] = ("stream_options", "temperature", "max_tokens")


def openai_fields(prompt: Prompt, options: RequestOptions) -> dict[str, object]:
    """Returns every field of a body but the one that holds the prompt's text."""
    fields: dict[str, object] = {"model": options.model, "max_tokens": options.output_tokens}
    fields["temperature"], fields["stream"] = options.temperature, options.stream
    if options.stream:
        fields["stream_options"] = {"include_usage": True}
    if "max_tokens" in options.omitted:
        fields["max_completion_tokens"] = options.output_tokens
    if prompt.tools and options.forbids_calls:
        fields["tool_choice"] = "none"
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
    takes_tools = takes_images = True
    read_event = staticmethod(openai_events.read_event)

    def asking_for(self, choices: int | None, logprobs: int | None, stop: list[str] | None) -> dict[str, object]:
        return stated(n=choices, logprobs=bool(logprobs), top_logprobs=logprobs, stop=stop)

    def body(self, prompt: Prompt, options: RequestOptions) -> Body:
        return json_body(openai_fields(prompt, options), b"messages", json_array(map(_turn, prompt.messages)))


def _turn(message: Message) -> list[Chunk]:
    fields: dict[str, object] = {"role": message.role}
    if message.images:
        images = (
            {"type": "image_url", "image_url": {"url": image.url}} | ({"uuid": image.uuid} if image.uuid else {})
            for image in message.images
        )
        return with_images(fields, images, "text", message)
    if message.call_id:
        fields["tool_call_id"] = message.call_id
    if message.calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_text}}
            for call in message.calls
        ]
    return with_text(fields, b"content", message)


register_dialect(Chat())
