import asyncio
import contextlib
import errno
import json
import socket
import ssl
import struct
import subprocess
import threading

import psutil
import pytest
import uvloop
from aiohttp import web
from wire.helpers import CHAT, ask, body_of, delta, http_server, raw_server, refusing_url

from firedamp.wire.client import Client
from firedamp.wire.dialect import Body
from firedamp.wire.http.errors import OutOfResources
from firedamp.wire.reply import DEFAULT_LIMITS, ReplyParser

ANSWER = delta("stop", content="hi")
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


async def on(server, action=ask, prefix=""):
    async with server as url, Client(url + prefix) as client:
        return await action(client)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def hang_up(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_what_the_server_receives(run):
    prompt = [b"a" * 10, b"b" * 3_000_001, *[b"c" * 5000] * 100, b"", b"d" * 2**16]
    seen = {}

    async def handler(request):
        seen.update({name.title(): value for name, value in request.headers.items()})
        seen.update(path=request.path, body=await request.read())
        return web.Response(body=ANSWER)

    reply = run(on(http_server(handler), lambda client: ask(client, body_of(*prompt), key="k"), "/team/"))
    assert (reply.content, reply.refusal) == ("hi", None)
    assert json.loads(seen["body"])["messages"][0]["content"].encode() == b"".join(prompt)
    assert (seen["path"], seen["Content-Type"]) == ("/team/v1/chat/completions", "application/json")
    assert (seen["Authorization"], seen["X-Request-Id"]) == ("Bearer k", "r-1")
    assert seen["Content-Length"] == str(len(seen["body"]))


def test_nothing_passes_between_requests_not_even_their_connection(run):
    seen = []

    async def handler(request):
        seen.append((request.transport, request.headers.get("Cookie"), request.headers.get("Authorization")))
        return web.Response(body=ANSWER, headers={"Set-Cookie": "session=a"})

    async def twice(client):
        client.url = client.url.replace("127.0.0.1", "localhost")  # Cookie jars ignore bare addresses anyway.
        await ask(client, key="a")
        await ask(client)

    run(on(http_server(handler), twice))
    assert seen[1][0] is not seen[0][0]
    assert seen[1][1:] == (None, None)


def test_there_is_no_connection_cap(run):
    everyone = asyncio.Barrier(128)

    async def handler(request):
        await asyncio.wait_for(everyone.wait(), 30)
        return web.Response(body=ANSWER)

    replies = run(on(http_server(handler), lambda client: asyncio.gather(*(ask(client) for _ in range(128)))))
    assert {reply.content for reply in replies} == {"hi"}


def test_no_redirect_is_followed_and_loopback_takes_no_proxy(run, monkeypatch):
    paths = []

    async def handler(request):
        paths.append(request.path)
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    with refusing_url() as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        reply = run(on(http_server(handler)))
    assert (reply.status, reply.refusal, paths) == (307, "request", ["/v1/chat/completions"])


def test_cancelling_closes_the_connection_and_keeps_the_text(run):
    closed = asyncio.Event()

    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(delta(content="so far"))
        try:
            await asyncio.Future()
        finally:
            closed.set()

    async def cancel(client):
        parser = ReplyParser(CHAT)
        task = asyncio.create_task(ask(client, parser=parser))
        await until(lambda: parser.answering)
        await hang_up(task)
        await until(closed.is_set)
        return parser.finish(1)

    reply = run(on(http_server(handler), cancel))
    assert (reply.content, reply.refusal) == ("so far", None)


def test_cancelling_a_stalled_upload_frees_its_socket(run):
    def ours(port):
        return [held for held in psutil.Process().net_connections() if held.raddr and held.raddr.port == port]

    async def cancel(port):
        async with Client(f"http://127.0.0.1:{port}") as client:
            task = asyncio.create_task(ask(client, body_of(*[b"x" * 2**20] * 64)))
            await until(lambda: ours(port))
            await asyncio.sleep(0.05)
            await hang_up(task)
            assert not ours(port)

    with socket.create_server(("127.0.0.1", 0)) as deaf:
        run(cancel(deaf.getsockname()[1]))


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=mock"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out ca.pem"
    subprocess.run(f"{request} {files}".split(), check=True, capture_output=True, cwd=folder)
    return folder / "ca.pem", folder / "key.pem"


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize(("status", "cause"), [(413, "body_size"), (401, "credentials")])
def test_a_refusal_during_the_upload_is_kept(run, certificate, scheme, head_first, status, cause):
    head = b"HTTP/1.1 %d No\r\nContent-Length: 2\r\n\r\n" % status
    writing, parser = threading.Event(), ReplyParser(CHAT)

    def refuse(listener):
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if scheme == "https":
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(*certificate)
            connection = tls.wrap_socket(connection, server_side=True)
        with connection:
            connection.recv(1024)
            if head_first:
                connection.sendall(head)
            writing.wait(30)
            connection.sendall(b"no" if head_first else head + b"no")

    def chunks():
        yield b"x" * 2**16
        writing.set()
        server.join()  # The refusal and the reset are now in our socket, and the loop has had no turn to read.
        yield from [b"x" * 2**16] * 63

    async def upload(port):
        async with Client(f"{scheme}://127.0.0.1:{port}", ca_pem=certificate[0].read_text()) as client:
            return await ask(client, Body(2**22, chunks()), parser=parser)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**18)
        server = threading.Thread(target=refuse, args=[listener], daemon=True)
        server.start()
        reply = run(upload(listener.getsockname()[1]))
    assert (reply.status, reply.refusal, reply.error) == (status, cause, "no")


def test_a_refusal_ends_an_upload_that_the_server_has_stopped_reading(run):
    async def exchange():
        async def answer(reader, writer):
            with contextlib.closing(writer):
                await asyncio.sleep(0.05)
                writer.write(b"HTTP/1.1 413 No\r\nContent-Length: 2\r\n\r\nno")
                await done.wait()

        done = asyncio.Event()
        async with (
            await asyncio.start_server(answer, "127.0.0.1", 0) as server,
            Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as client,
        ):
            try:
                return await asyncio.wait_for(ask(client, body_of(*[b"x" * 2**20] * 64)), 30)
            finally:
                done.set()

    assert run(exchange()).refusal == "body_size"


def test_a_key_cannot_add_a_header(run):
    with pytest.raises(ValueError, match="not one line") as raised:
        run(on(raw_server(b""), lambda client: ask(client, key="secret\r\nX-Admin: 1")))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("raw", [b"", b"not HTTP\r\n\r\n", CHUNKED, b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"])
def test_a_broken_reply_is_a_transport_error_that_shows_no_key(run, raw):
    reply = run(on(raw_server(raw), lambda client: ask(client, key="secret")))
    assert reply.refusal == "transport"
    assert reply.error
    assert "secret" not in reply.error


def test_bad_chunking_after_some_text_ends_the_request(run, caplog):
    async def exchange():
        parser = ReplyParser(CHAT)

        async def answer(reader, writer):
            with contextlib.closing(writer):
                await reader.read(2**16)
                first, second = delta(content="a"), delta(content="b")
                writer.write(CHUNKED + b"%x\r\n%s\r\n" % (len(first), first))
                await until(lambda: parser.answering)
                writer.write(b"%x\r\n%s\r\nnot a size\r\n" % (len(second), second))

        async with (
            await asyncio.start_server(answer, "127.0.0.1", 0) as server,
            Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as client,
        ):
            return await asyncio.wait_for(ask(client, parser=parser), 10)

    reply = run(exchange())
    assert (reply.content, reply.refusal) == ("ab", "transport")
    assert not caplog.records


def test_a_refused_connection_is_a_transport_error(run):
    with refusing_url() as url:
        reply = run(on(contextlib.nullcontext(url)))
    assert (reply.status, reply.refusal) == (None, "transport")


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL])
def test_our_own_shortage_is_not_blamed_on_the_target(code, monkeypatch):
    def connect(*arguments):
        raise OSError(code, "none left")

    monkeypatch.setattr(socket.socket, "connect", connect)
    with refusing_url() as url, pytest.raises(OutOfResources, match="none left"):
        asyncio.run(on(contextlib.nullcontext(url)))


@pytest.mark.parametrize("size", [1, 3])
def test_a_body_of_the_wrong_size_is_our_own_error(run, size):
    async def handler(request):
        return web.Response(body=await request.read())

    with pytest.raises(ValueError, match="do not add up"):
        run(on(http_server(handler), lambda client: ask(client, Body(size, [b"{}"]))))


def test_endless_bodies_are_cut(run):
    parser = ReplyParser(CHAT, DEFAULT_LIMITS._replace(read_bytes=10_000))

    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"x" * 20_000)
        await asyncio.Future()

    assert run(on(http_server(handler), lambda client: ask(client, parser=parser))).oversize
    page = run(on(http_server(handler), lambda client: client.call("GET", "/", key=None, most_bytes=10_000)))
    assert page == (200, b"x" * 10_000)


def test_get_gives_up(run):
    async def handler(request):
        await asyncio.Future()

    with pytest.raises(TimeoutError):
        run(on(http_server(handler), lambda client: client.call("GET", "/", key=None, timeout_s=0.05)))
