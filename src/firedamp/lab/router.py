"""The router. Like sglang-router it sends each request to a prefill and a decode node, and relays decode's reply.

It is the gateway too: it checks keys, keeps responses, reads images, and picks the salt for the nodes' caches.
"""

import asyncio
import random
import time
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web

from firedamp.lab import metrics
from firedamp.lab.apis import APIS
from firedamp.lab.apis.api import Output
from firedamp.lab.apis.responses import ResponsesApi
from firedamp.lab.fleet import Fleet, Worker
from firedamp.lab.keyring import Keyring
from firedamp.lab.protocol import (
    BLAME_HEADER,
    ID_HEADER,
    RELEASE_PATH,
    REPLICA_HEADER,
    TOO_LONG_HEADER,
    Refusal,
    TooLong,
    parse,
)
from firedamp.lab.races.retry_meets_abort import RetryMeetsAbort
from firedamp.lab.relay import RecordedStream, Scrambler, relay
from firedamp.lab.response_cache import Entry, ResponseCache
from firedamp.lab.response_store import ResponseStore
from firedamp.lab.scope import Scope
from firedamp.lab.server import Server, bearer_key
from firedamp.lab.settings import Defect, Node, Setup
from firedamp.lab.vision import Encoder

_TENANT_HEADER = "X-Tenant-Id"
_CLIENTS_HEADERS = "X-Session-Id", "X-Request-Id"
_COMPILE_S_A_BYTE, _MOST_COMPILE_S = 1e-4, 1.5
_OPENING_BYTES = 256
_SHED_LOOKUPS_PAST_CHATS = 32
_DECODE_REPORTS_WITHIN_S = 5.0


class _Salted(msgspec.Struct):
    cache_salt: str | None = None


class Router(Server):
    def __init__(self, setup: Setup, node: Node) -> None:
        super().__init__(setup, node)
        self.fleet = Fleet(setup.nodes)
        self._watches = [asyncio.create_task(worker.watch(self.session)) for worker in self.fleet.workers]
        self._retries = 0
        self._cache, self._store = ResponseCache(self.settings), ResponseStore(self.settings)
        self._encoder = Encoder(self.settings)
        self._rng = random.Random(self.settings.seed)
        cleans_up_late = self.settings.has(Defect.RETRY_MEETS_ABORT)
        self._late_clean_up = RetryMeetsAbort(self.settings.seed, self._release) if cleans_up_late else None
        self._keyring = Keyring(
            dict(zip(self.keys, setup.key_files, strict=True)),
            expires_accepted=not self.settings.has(Defect.REVOKED_KEY_WORKS),
        )
        # Callers' keys end here. To the nodes, which know nothing of revocation, the router shows one of its own.
        self._headers = {"Content-Type": "application/json"}
        if self.keys:
            self._headers["Authorization"] = f"Bearer {self.keys[0]}"

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._ask_first_prefill),
            web.get("/v1/responses/{id}", self._read_stored),
            web.get("/server_info", self._ask_first_prefill),
            web.get("/get_server_info", self._ask_first_prefill),
            web.get("/ready", self._readiness),
            web.get("/readiness", self._readiness),
            web.get("/metrics", self._metrics),
            web.post("/abort_request", self._tell_all),
            web.get("/flush_cache", self._tell_all),
            web.post("/flush_cache", self._tell_all),
        ]

    def admits(self, key: str) -> bool:
        standing = self._keyring.standing(key)
        return self._admits_stranger() if standing is None else not standing.revoked

    def _admits_stranger(self) -> bool:
        """An unknown key takes a lookup in case it is new, and that is the first work to be shed under load."""
        if self.open_chats <= _SHED_LOOKUPS_PAST_CHATS:
            return False
        if self.settings.has(Defect.AUTH_FAIL_OPEN):
            return True
        raise Refusal(503, "The key service is overloaded.")

    async def chat(self, request: web.Request) -> web.StreamResponse:
        self.refuse_if_draining()
        body = await request.read()
        fields = parse(body, dict[str, msgspec.Raw])
        salt = self._salt(request, parse(body, _Salted).cache_salt)
        if (key := self._cache.key(request.path, fields, salt)) and (hit := self._cache.find(key)):
            return web.Response(body=hit.body, content_type=hit.content_type)
        if self.settings.has(Defect.BLOCKING_GRAMMAR):  # on the loop that serves everyone
            time.sleep(min(len(fields.get("response_format", b"")) * _COMPILE_S_A_BYTE, _MOST_COMPILE_S))
        stores, owner = self._store.is_on and request.path == ResponsesApi.path, self._salt(request, None)
        fields |= self._store.continued(body, owner) if stores else {}
        images, stream = self._encoder.encode(fields, salt), RecordedStream(records=bool(key or stores))
        try:
            response = await self._forward(request, fields, salt, stream)
        except (asyncio.CancelledError, ConnectionError):
            self._encoder.cancel(images)
            if self._late_clean_up and stream.prepared:
                self._late_clean_up.cancelled(fields)
            raise
        reply = response.body if isinstance(response, web.Response) else stream.recorded
        if response.status == 200 and isinstance(reply, bytes) and not stream.has_failed:
            if key:
                self._cache.add(Entry(key, reply, response.content_type))
            if stores:
                self._store.keep(fields, reply, owner)
        return response

    async def _read_stored(self, request: web.Request) -> web.Response:
        return web.json_response(self._store.read(request.match_info["id"], self._salt(request, None)))

    async def _forward(
        self, request: web.Request, fields: dict[str, msgspec.Raw], salt: str | None, stream: RecordedStream
    ) -> web.StreamResponse:
        session, rid = (ascii(named) if (named := request.headers.get(name)) else None for name in _CLIENTS_HEADERS)
        opening = hash(session) if session else _opening(fields)
        pinned = request.headers.get(REPLICA_HEADER)
        failed = [each for each in self.fleet.available("prefill") if pinned not in (None, each.node.name)]
        passed_over = len(failed)
        refusal = _no_node()
        while pair := self.fleet.pair(opening, failed):
            prefill, decode = pair
            self._retries += len(failed) > passed_over
            room = random.getrandbits(63)
            if self._late_clean_up:
                self._late_clean_up.forwarded(fields, room)
            bootstrap = {
                "bootstrap_host": prefill.node.host,
                "bootstrap_port": prefill.node.port,
                "bootstrap_room": room,
            }
            forwarded = msgspec.json.encode({"rid": rid, **fields, "cache_salt": salt, "session": session, **bootstrap})
            try:
                stream.headers[REPLICA_HEADER] = prefill.node.name
                response = await self._attempt(request, forwarded, opening, (prefill, decode), stream)
                if response is not stream:
                    response.headers[REPLICA_HEADER] = prefill.node.name
                return response
            except TooLong as error:
                if self.settings.has(Defect.WRONG_STATUS):
                    raise Refusal(500, error.message) from None
                if not (self.settings.refuse_in_stream and bytes(fields.get("stream", b"")) == b"true"):
                    raise
                return web.Response(body=APIS[request.path].error_events(error), content_type="text/event-stream")
            except Refusal as error:
                if error.status < 500:
                    raise
                refusal = error
                failed.append(prefill if error.blame == "prefill" else decode)
        # Whatever broke the last handoff, to the client it is a node behind a gateway.
        raise Refusal(502, refusal.message) if refusal.status == 500 else refusal

    async def _release(self, room: int) -> None:
        """Tells the decode nodes that a room's request has finished."""
        for worker in self.fleet.available("decode"):
            with suppress(Refusal):
                async with worker.call():
                    (await self._post(f"{RELEASE_PATH}{room}", b"", worker)).release()

    def _salt(self, request: web.Request, asked: str | None) -> str | None:
        """Each kind has a prefix of its own, so that no caller can spell a salt of another kind."""
        if tenant := request.headers.get(_TENANT_HEADER):
            # A header need not be UTF-8, but the body that carries it on must.
            return f"tenant:{tenant!a}"
        if asked:
            return f"salt:{asked}"
        standing = self._keyring.standing(bearer_key(request))
        return standing.salt if standing else None

    async def _attempt(
        self, request: web.Request, body: bytes, opening: int, pair: tuple[Worker, Worker], stream: RecordedStream
    ) -> web.StreamResponse:
        """Raises a refusal only while the client has been sent nothing, so the caller is free to try again."""
        (prefill, decode), until_answered = pair, Scope()
        prefilling = asyncio.create_task(self._prefill(request.path, body, prefill, until_answered))
        prefill.charge(opening, len(body), prefilling)
        try:
            async with decode.call(len(body)):
                async with until_answered.guard():
                    response = await self._post(request.path, body, decode)
                async with response:
                    if response.content_type != "text/event-stream":
                        return await _copy(response)
                    await stream.prepare(request)
                    scrambles = self.settings.has(Defect.RELAY_SCRAMBLE)
                    await relay(response, stream, Scrambler(self._rng) if scrambles else None)
        except Refusal as refusal:
            if not stream.prepared:
                prefilling.cancel()
                raise
            api = APIS[request.path](Output(response.headers[ID_HEADER]))
            stream.has_failed = True
            invents = self.settings.has(Defect.INVENTED_STOP)
            await stream.write(api.ending("stop", with_usage=False) if invents else api.error_events(refusal))
        except BaseException:
            prefilling.cancel()
            raise
        return stream

    async def _prefill(self, path: str, body: bytes, worker: Worker, until_answered: Scope) -> None:
        try:
            async with worker.call():
                try:
                    async with await self._post(path, body, worker) as response:
                        await response.read()
                except aiohttp.ClientError:
                    # Decode sees a death on its own socket, and it alone knows whether the pages had all arrived.
                    await asyncio.sleep(_DECODE_REPORTS_WITHIN_S)
                    raise
        except Refusal as refusal:
            until_answered.interrupt(refusal)

    async def _post(self, path: str, body: bytes, worker: Worker) -> aiohttp.ClientResponse:
        response = await self.session.post(worker.node.url + path, data=body, headers=self._headers)
        if response.ok:
            return response
        async with response:
            message = response.reason or ""
            with suppress(aiohttp.ContentTypeError, KeyError, TypeError):
                fields = await response.json()
                message = fields.get("error", fields)["message"]
        if TOO_LONG_HEADER in response.headers:
            raise TooLong(message)
        blame = response.headers.get(BLAME_HEADER, worker.node.role)
        raise Refusal(response.status, message, "prefill" if blame == "prefill" else "decode")

    async def _ask(self, request: web.Request, body: bytes, worker: Worker) -> web.Response:
        url = worker.node.url + request.path_qs
        async with (
            worker.call(),
            self.session.request(request.method, url, data=body or None, headers=self._headers) as response,
        ):
            return await _copy(response)

    async def _ask_first_prefill(self, request: web.Request) -> web.Response:
        for worker in self.fleet.available("prefill"):
            with suppress(Refusal):
                return await self._ask(request, b"", worker)
        raise _no_node()

    async def _tell_all(self, request: web.Request) -> web.Response:
        body = await request.read()
        replies = await asyncio.gather(*(self._ask(request, body, each) for each in self.fleet.workers if each.up))
        if not replies:
            raise _no_node()
        return max(replies, key=lambda reply: reply.status)

    async def _readiness(self, request: web.Request) -> web.Response:
        if not (self.fleet.available("prefill") and self.fleet.available("decode")):
            raise _no_node()
        return web.json_response({"status": "ready", **self._census()})

    async def _metrics(self, request: web.Request) -> web.Response:
        return metrics.expose({**self._census(), "retries_total": self._retries}, prefix="sgl_router_")

    def _census(self) -> dict[str, int]:
        workers = self.fleet.workers
        return {"healthy_workers": sum(worker.up for worker in workers), "total_workers": len(workers)}


def _opening(fields: dict[str, msgspec.Raw]) -> int:
    """Stands for how the prompt starts: with its tool definitions, if it has any."""
    tools = bytes(memoryview(fields.get("tools", b""))[:_OPENING_BYTES])
    prompt = next((fields[name] for name in ("messages", "input", "prompt") if name in fields), b"")
    text = bytes(memoryview(prompt)[:_OPENING_BYTES])
    return hash((tools + text)[:_OPENING_BYTES] if b"{" in tools else text)


def _no_node() -> Refusal:
    return Refusal(503, "No available prefill and decode nodes.")


async def _copy(response: aiohttp.ClientResponse) -> web.Response:
    return web.Response(status=response.status, body=await response.read(), content_type=response.content_type)
