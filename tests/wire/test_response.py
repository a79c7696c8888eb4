"""After the first token, bytes are held and parsed in batches. None may be lost, and each keeps its own time."""

import asyncio
import contextlib
import gzip
import itertools
import random
import socket
import threading
import time
import zlib

import pytest
import uvloop
from aiohttp import web
from wire.helpers import CHAT, ask, body_of, delta, http_server

from firedamp.wire.client import Client
from firedamp.wire.http.response import Response
from firedamp.wire.reply import DEFAULT_LIMITS, ReplyParser


def exchange(goes_on, parser):
    """The server sends a first token, and `goes_on` once the client has it."""

    async def handler(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(delta(content="first"))
        while not parser.answering:
            await asyncio.sleep(0.001)
        with contextlib.suppress(ConnectionError):
            await goes_on(request, response)
        return response

    async def both():
        async with http_server(handler) as url, Client(url) as client:
            return await asyncio.wait_for(ask(client, parser=parser), 30)

    return uvloop.run(both())


def read_at(*reads):
    """Each read is its bytes and its time, or if it was late, the two times between which it came."""
    parser = ReplyParser(CHAT)
    response = Response(parser.start, parser, 0.0)
    response.received(HEAD, 0.0)
    for data, *times in reads:
        if len(times) == 1:
            response.received(data, *times)
        else:
            response.received_late(data, *times, is_stamped=True)
    parsed = parser.chunks
    response.close()
    return parsed, parser.finish(99.0)


def tokens(count):
    return chunk(delta(content="a")) * count


def test_held_tokens_keep_the_time_at_which_they_came():
    parsed, reply = read_at((tokens(1), 1.0), (tokens(1), 1.125), (tokens(1), 1.375))
    assert (parsed, reply.content, reply.first_token_s, reply.last_token_s) == (1, "aaa", 1.0, 1.375)
    assert reply.gaps == ({-192: 1, -128: 1}, 0.25, 0.0)


@pytest.mark.parametrize("seed", range(30))
def test_pieces_that_are_fed_together_give_the_reply_that_they_give_one_by_one(seed):
    plain = [delta(content=text) for text in ("a", " word", "é", 'q"\n')]
    odd = [delta(content=""), delta(reasoning="hm"), b": ping\n\n", plain[0][:20], plain[0].replace(b'"a"', b'"a","b"')]
    pieces = random.Random(seed).choices([*plain, *odd], [10] * 4 + [seed % 3] * 5, k=200)
    times_s, together, apart = [0.01 * at for at in range(200)], ReplyParser(CHAT), ReplyParser(CHAT)
    for first in range(0, 200, 50):
        together.feed_each(pieces[first : first + 50], times_s[first : first + 50])
    for piece, at_s in zip(pieces, times_s, strict=True):
        apart.feed(piece, at_s)
    assert together.finish(9.0) == apart.finish(9.0)


def test_a_reply_ends_when_its_last_bytes_came_and_not_when_they_were_read():
    response = Response((parser := ReplyParser(CHAT)).start, parser, 0.0)
    response.received(HEAD + tokens(1), 1.0)
    assert response.ended_at is None
    response.received_late(tokens(2) + chunk(b""), 1.0, 2.5, is_stamped=True)
    assert response.ended_at == 2.5


def test_chunks_that_piled_up_while_the_tester_stood_still_make_no_gap():
    _, reply = read_at((tokens(1), 1.0), (tokens(1), 1.125), (tokens(16), 1.125, 3.125), (tokens(1), 3.25))
    assert reply.gaps == ({-192: 1}, 0.125, 2.0)


def test_the_silence_that_was_seen_before_the_tester_stood_still_counts():
    assert read_at((tokens(1), 1.0), (tokens(16), 3.0, 4.0))[1].gaps == ({}, 2.0, 1.0)


def test_one_event_that_is_read_late_has_the_kernels_time():
    assert read_at((tokens(1), 1.0), (tokens(1), 1.0, 3.0))[1].gaps == ({64: 1}, 2.0, 0.0)


@pytest.mark.parametrize("streams", [1, 40], ids=["alone", "in a crowd"])
def test_a_stall_of_the_tester_is_no_gap_of_the_target(streams):
    parsers, resumed = [ReplyParser(CHAT) for _ in range(streams)], threading.Event()

    def serve(listener):
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(listener.accept()[0]) for _ in parsers]
            for connection in connections:
                connection.recv(2**16)
                connection.sendall(HEAD)
            while not resumed.wait(0.01):
                for connection in connections:
                    connection.sendall(tokens(1))
            for connection in connections:
                connection.sendall(chunk(b""))

    async def stall(port):
        async with Client(f"http://127.0.0.1:{port}") as client, asyncio.timeout(30):
            replies = asyncio.gather(*(ask(client, parser=parser) for parser in parsers))
            while not all(parser.answering for parser in parsers):
                await asyncio.sleep(0.02)
            time.sleep(1.5)
            resumed.set()
            return await replies

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        replies = uvloop.run(stall(listener.getsockname()[1]))
    assert all(reply.gaps.longest_s < 0.75 < reply.gaps.unseen_s for reply in replies)


@pytest.mark.parametrize(
    ("pieces", "opens_in_reasoning", "at"),
    [
        ([{"content": "\n"}, {"content": "Hi"}], False, 1),
        ([{"reasoning": "Hm"}, {"reasoning_content": "."}, {"content": "Hi"}, {"content": "."}], False, 2),
        ([{"content": text} for text in ("<th", "ink>", "Hm", "</", "think>", "\n\n", "Hi")], False, 6),
        ([{"content": text} for text in ("Hm", "</think>Hi")], True, 1),
        ([{"content": text} for text in ("<", "b>")], False, 1),
        ([{"reasoning": "Hm"}, {"tool_calls": [{"function": {"name": "f"}}]}], False, 1),
        ([{"reasoning": "Hm"}], False, None),
    ],
)
def test_the_first_answer_token_is_the_first_that_is_not_reasoning(pieces, opens_in_reasoning, at):
    parser = ReplyParser(CHAT)
    parser.opens_in_reasoning = opens_in_reasoning
    for at_s, fields in enumerate(pieces):
        parser.feed(delta(**fields), at_s)
    assert (parser.finish(9).first_token_s, parser.finish(9).first_answer_s) == (0, at)


def test_what_is_held_when_the_connection_breaks_is_kept():
    async def goes_on(request, response):
        await response.write(delta(content=" leak"))
        request.transport.close()

    reply = exchange(goes_on, ReplyParser(CHAT))
    assert (reply.content, reply.refusal) == ("first leak", "transport")


def test_an_endless_stream_is_cut():
    async def goes_on(_, response):
        for _ in itertools.count():
            await response.write(delta(content=" more"))
            await asyncio.sleep(0)

    reply = exchange(goes_on, parser := ReplyParser(CHAT, DEFAULT_LIMITS._replace(chunks=50)))
    assert (parser.has_enough, reply.refusal) == (True, None)


def in_pieces(pieces, pause_s=0):
    """Returns the reply of a server that sends each of these pieces by itself, and then closes."""

    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.readuntil(b"}]}")
            for piece in pieces:
                writer.write(piece)
                await asyncio.sleep(0.002)

    async def both():
        async with (
            await asyncio.start_server(answer, "127.0.0.1", 0) as server,
            Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as client,
            asyncio.timeout(30),
        ):
            parser = ReplyParser(CHAT)
            await client.chat(body_of(b"hi"), parser, key=None, request_id="r", started_at=0, read_pause_s=pause_s)
            return parser.finish(0)

    return uvloop.run(both())


def chunk(data, extension=b""):
    return b"%X%s\r\n%s\r\n" % (len(data), extension, data)


HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize("seed", range(20))
def test_the_body_is_the_same_however_it_is_cut_into_chunks_and_reads(seed):
    draw, pieces = random.Random(seed), [HEAD]
    for number in range(12):
        event = delta(content=f"{number} ").replace(b"\n", draw.choice([b"\n", b"\r\n"]))
        cut = draw.choice([0, 0, draw.randrange(len(event))])
        framed = b"".join(chunk(part, draw.choice([b"", b"", b";a=b"])) for part in (event[:cut], event[cut:]) if part)
        cut = draw.choice([0, 1, 3, 4, -4, -2, -1, draw.randrange(len(framed))])
        pieces[-1:] = [pieces[-1] + framed[:cut], framed[cut:]] if draw.random() < 0.5 else [pieces[-1], framed]
    reply = in_pieces([*pieces, chunk(delta("stop")) + chunk(b"")])
    assert (reply.content, reply.error, reply.refusal) == ("".join(f"{n} " for n in range(12)), "", None)


def test_text_that_looks_like_a_chunk_is_not_taken_for_one():
    first, inner = delta(content="a"), b"2\r\nhi\r\n"
    reply = in_pieces([HEAD, b"%x\r\n%s" % (len(first + inner), first), inner, b"\r\n" + chunk(b"")])
    assert (reply.content, reply.error) == ("a", "2\nhi")


@pytest.mark.parametrize("pause_s", [0, 0.05], ids=["fast reader", "slow reader"])
@pytest.mark.parametrize("ending", [b"", b"not a size\r\n"], ids=["closed", "malformed"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "gzip"])
def test_every_reader_keeps_what_came_just_before_a_break(pause_s, ending, is_packed):
    head = HEAD.replace(b"OK", b"OK\r\nContent-Encoding: gzip") if is_packed else HEAD
    first, second = (chunk((gzip.compress if is_packed else bytes)(delta(content=text))) for text in "ab")
    reply = in_pieces([head, first, second + ending], pause_s)
    assert (reply.content, reply.refusal) == ("ab", "transport")


@pytest.mark.parametrize("window", [15, -15], ids=["zlib", "raw"])
def test_deflate_is_read_with_or_without_its_header(window):
    packed = zlib.compress(delta("stop", content="a" * 200_000), wbits=window)
    reply = in_pieces([b"HTTP/1.1 200 OK\r\nContent-Encoding: deflate\r\n\r\n", packed[:9], packed[9:]])
    assert (reply.content, reply.refusal) == ("a" * 200_000, None)


def test_a_small_body_that_unpacks_without_end_is_cut():
    reply = in_pieces([b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n", gzip.compress(bytes(2**26), 1)])
    assert reply.oversize


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ([b"HTTP/1.1 200 OK\r\n", *[b"A: b\r\n" * 2**14] * 4], "have no end"),
        ([b"HTTP/1.1 100 Continue\r\n\r\n" * 2**12] * 4, "have no end"),
        ([HEAD.replace(b"OK", b"OK\r\nContent-Encoding: br")], "compressed with br"),
        ([HEAD.replace(b"OK", b"OK\r\nContent-Encoding: gzip"), chunk(b"\x1f plain")], "can't be decompressed"),
    ],
)
def test_a_reply_that_cannot_be_read_says_why(pieces, words):
    reply = in_pieces(pieces)
    assert (reply.refusal, words in reply.error) == ("transport", True)


def test_only_the_final_response_is_read():
    first, second = (HEAD + chunk(delta("stop", content=text)) + chunk(b"") for text in "ab")
    reply = in_pieces([b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n", first + second])
    assert (reply.status, reply.content, reply.refusal) == (200, "a", None)


def test_a_ping_after_a_token_does_not_give_the_token_its_time():
    assert read_at((tokens(1), 1.0), (tokens(1) + chunk(b": ping\n\n"), 1.0, 3.0))[1].gaps == ({}, 0.0, 2.0)


def test_a_slow_reader_that_hangs_up_keeps_what_had_come():
    parser, sent = ReplyParser(CHAT), asyncio.Event()

    async def handler(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(delta(content="first"))
        while not parser.answering:
            await asyncio.sleep(0.001)
        await response.write(delta(content=" leak"))
        sent.set()
        await asyncio.Future()

    async def hang_up():
        async with http_server(handler) as url, Client(url) as client:
            task = asyncio.create_task(ask(client, parser=parser, read_pause_s=60))
            await asyncio.wait_for(sent.wait(), 30)
            task.cancel()
            await asyncio.wait([task])

    uvloop.run(hang_up())
    assert parser.finish(1).content == "first leak"
