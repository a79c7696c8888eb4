"""The dialect of OpenAI's completions API, which continues bare text with no chat template."""

from firedamp.traffic.prompt_model import Chunk, Prompt
from firedamp.wire import openai_events
from firedamp.wire.dialect import Body, Dialect, RequestOptions, json_body, register_dialect, stated
from firedamp.wire.dialects.chat import openai_fields


class Completions(Dialect):
    name = "completions"
    path = "/v1/completions"
    optional_fields = ("stream_options", "temperature")
    continues_text = True
    read_event = staticmethod(openai_events.read_event)

    def asking_for(self, choices: int | None, logprobs: int | None, stop: list[str] | None) -> dict[str, object]:
        return stated(n=choices, logprobs=logprobs, stop=stop)

    def body(self, prompt: Prompt, options: RequestOptions) -> Body:
        chunks: list[Chunk] = [b'"']
        for message in prompt.messages:
            for part in message.parts:
                chunks += [b"Answer: ", *part.chunks, b"\\n"] if message.role == "assistant" else part.chunks
        # The prompt opens its own answer, since a base model follows no instruction.
        chunks.append(b'\\nAnswer: %s"' % prompt.answer_opening)
        return json_body(openai_fields(prompt, options), b"prompt", chunks)


register_dialect(Completions())
