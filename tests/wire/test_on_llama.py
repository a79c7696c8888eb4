import asyncio

import pytest
from support.llama import llama_server
from wire.helpers import ask, body_of

from firedamp.wire.client import Client
from firedamp.wire.discovery import discover


@pytest.mark.real
def test_discovery_and_chat_on_a_real_engine():
    async def talk(url):
        async with Client(url) as client:
            found = await discover(client, key="key-a", model=None)
            assert (found.model, found.context_tokens, found.engine) == ("smol", 512, "llama.cpp")
            for stream in (True, False):
                body = body_of(b"What is the capital of France?", stream=stream, max_tokens=12)
                reply = await ask(client, body, key="key-b")
                assert "Paris" in reply.content
                assert (reply.refusal, reply.error, reply.prompt_tokens, reply.chunks > 1) == (None, "", 37, stream)
                assert reply.finish_reason in ("stop", "length")
            assert (await ask(client, key="wrong")).refusal == "credentials"
            assert (await ask(client, body_of(b"word " * 600), key="key-a")).refusal == "length"

    with llama_server(slot_tokens=512) as server:
        asyncio.run(talk(server.url))
