"""The least that aiohttp can do: it posts one ready body over kept connections, and drops the replies unread."""

import argparse
import asyncio
import json

import aiohttp
import uvloop


async def post(url: str, prompt_tokens: int, chunks: int, at_once: int, requests: int) -> None:
    messages = [{"role": "user", "content": "abc " * prompt_tokens}]
    body = json.dumps({"max_tokens": chunks, "stream": True, "messages": messages}).encode()
    waiting = iter(range(requests))

    async def slot(session: aiohttp.ClientSession) -> None:
        for _ in waiting:
            async with session.post(f"{url}/v1/chat/completions", data=body, raise_for_status=True) as response:
                async for _data in response.content.iter_any():
                    pass

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(slot(session) for _ in range(at_once)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    for name in "prompt_tokens", "chunks", "at_once", "requests":
        parser.add_argument(name, type=int)
    uvloop.run(post(**vars(parser.parse_args())))
