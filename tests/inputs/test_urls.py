"""Where each shape of URL is posted to, directly and through a proxy, by Firedamp and by its repro scripts."""

import asyncio
import pickle
from urllib.parse import urlsplit

import msgspec
import pytest
import uvloop
from support.mock import Mock
from support.proxy import PASSWORD, TOKEN, certified, clear_variables, forward_proxy, refusal
from wire.helpers import ask, body_of, raw_server, refusing_url

from firedamp.cluster.key_relay import for_driver
from firedamp.report.repro import repro_script, script_connection
from firedamp.runner.options import Options
from firedamp.runner.targets import open_target
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys
from firedamp.spec.proxies import Proxies
from firedamp.spec.stored_form import stored_target
from firedamp.spec.target import Target
from firedamp.spec.urls import base_url, route
from firedamp.wire.client import Client
from firedamp.wire.engine import Health
from firedamp.wire.http import proxy as wire_proxy
from firedamp.wire.http.errors import ProxyFailure

CHAT, AZURE, VERSION = "/chat/completions", "/openai/deployments/gpt", "?api-version=2024-10-21"
SHAPES = [  # as given, where prompts go, and where models are listed
    ("", f"/v1{CHAT}", "/v1/models"),
    ("/v1/", f"/v1{CHAT}", "/v1/models"),
    (f"/team/v1{CHAT}", f"/team/v1{CHAT}", "/team/v1/models"),
    ("/v1/completions", "/v1/completions", "/v1/models"),
    ("/openai", f"/openai/v1{CHAT}", "/openai/v1/models"),
    ("/v2", f"/v2/v1{CHAT}", "/v2/v1/models"),
    ("/v1/messages", "/v1/messages", "/v1/models"),
    ("/anthropic/v1/messages/", "/anthropic/v1/messages", "/anthropic/v1/models"),
    ("/v1/responses", "/v1/responses", "/v1/models"),
    (f"/openai/responses{VERSION}", f"/openai/responses{VERSION}", f"/openai/models{VERSION}"),
    ("/messages/v1", f"/messages/v1{CHAT}", "/messages/v1/models"),
    ("/completions", f"/completions/v1{CHAT}", "/completions/v1/models"),
    ("/v1beta/openai/v1", f"/v1beta/openai/v1{CHAT}", "/v1beta/openai/v1/models"),
    (f"{AZURE}/v1/completions", f"{AZURE}/v1/completions", f"{AZURE}/v1/models"),
    ("/v1beta/openai/", f"/v1beta/openai{CHAT}", "/v1beta/openai/models"),
    (CHAT, CHAT, "/models"),
    (f"/api/paas/v4{CHAT}/", f"/api/paas/v4{CHAT}", "/api/paas/v4/models"),
    ("/v1/completions?code=a/", "/v1/completions?code=a/", "/v1/models?code=a/"),
    (f"/openai/v1{VERSION}", f"/openai/v1{CHAT}{VERSION}", f"/openai/v1/models{VERSION}"),
    (AZURE + VERSION, AZURE + CHAT + VERSION, f"/openai/models{VERSION}"),
    (AZURE + CHAT + VERSION, AZURE + CHAT + VERSION, f"/openai/models{VERSION}"),
    (f"{AZURE}/completions{VERSION}", f"{AZURE}/completions{VERSION}", f"/openai/models{VERSION}"),
]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return certified(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def proxy(certificate, monkeypatch):
    with Mock(lambda request: None, models=("smol",)) as mock, forward_proxy(mock, {}, certificate[1]) as proxy:
        for name in "HTTP_PROXY", "https_proxy":
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setitem(repro_script.CASE, "ca_pem", certificate[0])
        yield proxy


def using(client, action=ask):
    async def use():
        async with client:
            return await action(client)

    return uvloop.run(use())


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_each_shape_works_through_a_proxy(proxy, certificate, scheme):
    async def both(client):
        listed, _ = await client.call("GET", "/v1/models", key="k")
        return listed, (await client.call("POST", target.path, key="k", json={}))[0]

    for given, posted, listed in SHAPES:
        target = Target(url=base_url(f"{scheme}://llm.test{given}"), ca_pem=certificate[0])
        proxy.routes, proxy.seen = {listed: "/v1/models", posted: "/elsewhere"}, []
        assert using(Client.to(target, None), both) == (200, 404), given
        for url in f"{scheme}://llm.test{given}", target.url:
            headers = {"Authorization": "Bearer k"}
            connection, asked = script_connection.connect(url, target.path, headers, certificate[0])
            connection.request("POST", asked, b"", headers)
            connection.getresponse().close()
            connection.close()
        assert [asked for asked, _ in proxy.seen] == [listed, *[posted] * 3]
        for _, headers in proxy.seen:
            assert (headers["host"], headers["authorization"]) == ("llm.test", "Bearer k")
            assert headers.get("api-key") == ("k" if given.startswith(AZURE) and "/v1/" not in given else None)
            assert "proxy-authorization" not in headers
        assert Target(url=base_url(target.url), endpoint=target.endpoint).url == target.url  # as `init` writes it


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_large_prompt_streams_through_a_proxy(proxy, certificate, scheme):
    proxy.routes = {f"/v1{CHAT}": f"/v1{CHAT}"}
    client = Client(f"{scheme}://llm.test", ca_pem=certificate[0])
    reply = using(client, lambda client: ask(client, body_of(b"abcd" * 20_000, b" hi")))
    assert (reply.status, reply.refusal, reply.error) == (200, None, "")


def test_an_entra_token_is_no_api_key(proxy):
    using(Client(f"http://llm.test{AZURE}{CHAT}"), lambda client: ask(client, key="eyJhbGci.e30.x"))
    assert "api-key" not in proxy.seen[0][1]


@pytest.mark.parametrize("root", ["/v1beta/openai", "/completions", AZURE])
def test_a_stored_root_keeps_its_meaning(root):
    target = msgspec.convert({"format": 1, "url": f"http://llm.test{root}", "endpoint": "chat"}, Target)
    assert route(target.url, target.path) == f"http://llm.test{root}/v1{CHAT}"


def test_a_hook_keeps_both_queries():
    assert route("http://llm.test?a=1", "/flush_cache?timeout=1") == "http://llm.test/flush_cache?a=1&timeout=1"


def test_a_query_is_not_stored_and_is_cut_as_it_was_sent(proxy):
    target = Target(url=base_url(f"http://llm.test{VERSION}&sig=hush%2fhush%2b|é%3D&hushtoken=="))
    assert stored_target(target).url == f"http://llm.test{VERSION}&[hidden]&[hidden]"
    using(Client.to(target, keys := Keys([], target)))
    said = keys.redact(f"{proxy.seen[0][0]} {target.url} hush/hush+|é= {PASSWORD} {TOKEN}")
    assert not any(secret in said for secret in ("hush", PASSWORD, TOKEN)), said


def test_a_script_sends_a_bad_key_without_the_parameters_that_might_admit_it(proxy, monkeypatch):
    tenant = {"key_env": "UNSET", "headers": {}, "body_env": {}, "blocks": []}
    for name, value in {"tenants": {"a": tenant}, "opening": ""}.items():
        monkeypatch.setitem(repro_script.CASE, name, value)
    request = {"id": "r1", "tenant": "a", "tokens": 1, "blocks": 0, "ending": "", "body": {}, "deadline_s": 10}
    for key in "own", "wrong":
        repro_script.send(f"http://llm.test{VERSION}&code=hush", request | {"key": key, "path": f"/v1{CHAT}"})
    assert [asked for asked, _ in proxy.seen] == [f"/v1{CHAT}{VERSION}&code=hush", f"/v1{CHAT}{VERSION}"]


def test_a_url_without_its_scheme_is_not_quoted():
    with pytest.raises(InputError, match="no such file") as raised, open_target(Options(target="llm.test?key=hush")):
        pass
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_direct"),
    [
        ("http://llm.test", "other.test,m.test", False),
        ("http://a.llm.test:8000", "other.test, .llm.test", True),
        ("http://llm.test:8000", "llm.test:8000", True),
        ("http://llm.test", "other.test,*", True),
        ("http://192.0.2.7:8000", "192.0.2.0/24", True),
        ("http://192.0.2.7:8000", "192.0.2.8/29", False),
        ("https://llm.test", "", True),
        *((f"http://{host}:8000", "", True) for host in ("localhost", "127.0.0.2", "[::1]", "0.0.0.0")),
    ],
)
def test_what_goes_direct(monkeypatch, url, no_proxy, is_direct):
    monkeypatch.setenv("HTTP_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    chosen = [Proxies().for_url(url), script_connection.proxy_for(urlsplit(url))]
    assert [each is None for each in chosen] == [is_direct] * 2


@pytest.mark.parametrize("text", ["socks5://me:hush@127.0.0.1:1", "me:hush/x@127.0.0.1:1", "me:12#hush@127.0.0.1:1"])
def test_a_bad_proxy_is_refused_without_being_quoted(monkeypatch, text):
    monkeypatch.setenv("ALL_PROXY", text)
    with pytest.raises(InputError, match=r"\$ALL_PROXY is not") as raised:
        Keys([], Target(url="http://llm.test"))
    assert "hush" not in str(raised.value)
    with pytest.raises(script_connection.Untested, match="takes only a proxy like"):
        script_connection.proxy_for(urlsplit("http://llm.test"))


def test_a_driver_elsewhere_takes_the_runs_proxy(proxy, monkeypatch):
    target = Target(url="http://llm.test")
    sent = pickle.dumps(for_driver(Keys([], target)))
    clear_variables(monkeypatch)
    using(Client.to(target, pickle.loads(sent)))
    assert proxy.seen


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxys_own_failure_is_not_the_targets(proxy, monkeypatch, scheme):
    def failure(url):
        monkeypatch.setenv(f"{scheme}_proxy", url)
        with pytest.raises(ProxyFailure) as raised:
            using(Client(f"{scheme}://llm.test"))
        assert "7Hq2" not in repr(raised.value)
        return str(raised.value)

    assert "rejected its user name and password" in failure(proxy.url.replace("me:", "you:"))
    with refusing_url() as closed:
        assert "can't be reached" in failure(closed.replace("//", "//me:7Hq2@"))
    proxy.answer = refusal(403, "X-Squid-Error: ERR_ACCESS_DENIED 0")
    assert "turned the request away (403)" in failure(proxy.url)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_dead_target_behind_a_proxy_is_not_shedding_load(proxy, scheme):
    proxy.answer = refusal(503, "X-Squid-Error: ERR_CONNECT_FAIL 111")
    reply = using(Client(f"{scheme}://llm.test"))
    assert (reply.refusal, "got no answer from the target (503)" in reply.error) == ("transport", True)


def test_a_proxy_that_is_down_does_not_prove_that_a_node_is(monkeypatch):
    with refusing_url() as closed:
        assert not using(Client(closed), lambda client: Health(client, None).answers(unless_draining=False))
        monkeypatch.setenv("http_proxy", closed)
        assert using(Client("http://llm.test"), lambda client: Health(client, None).answers(unless_draining=False))


def test_a_tunnel_that_never_opens_is_given_up(monkeypatch):
    async def through(url):
        monkeypatch.setenv("https_proxy", url)
        async with asyncio.timeout(10), Client("https://llm.test") as client:
            return await ask(client)

    async def silent_then_garbled():
        held = []
        async with await asyncio.start_server(lambda _, writer: held.append(writer), "127.0.0.1", 0) as silent:
            with monkeypatch.context() as patch:
                patch.setattr(wire_proxy, "_TUNNEL_WITHIN_S", 0.2)
                reply = await through(f"127.0.0.1:{silent.sockets[0].getsockname()[1]}")
            for writer in held:
                writer.close()
        assert reply.refusal == "transport"
        async with raw_server(b"SSH-2.0\r\n\r\n") as url:
            with pytest.raises(ProxyFailure, match="no HTTP answer"):
                await through(url)

    uvloop.run(silent_then_garbled())
