"""Asks a target which models it serves and what their limits are.

Only the fields named here leave this module: SGLang's server info also holds its API keys.
"""

import asyncio
import os
from typing import Any, NamedTuple

import aiohttp
import msgspec

from firedamp.spec.errors import InputError, Unreachable
from firedamp.spec.redaction import shown_url
from firedamp.wire.client import Client
from firedamp.wire.values import as_count, as_list, as_name, dig, load_object

_OPTIONAL_PATHS = ("/server_info", "/get_server_info", "/props", "/version")
_ENGINE_BY_OWNER: dict[str | None, str] = {"sglang": "sglang", "vllm": "vllm", "llamacpp": "llama.cpp"}
_SGLANG_RESERVED_TOKENS = 6
_MODELS_SHOWN = 20


class Discovery(msgspec.Struct):
    models: list[str]
    model: str
    context_tokens: int | None = None
    pool_tokens: int | None = None
    engine: str | None = None
    version: str | None = None
    auto_truncate: bool = False


class _Page(NamedTuple):
    status: int | None = None
    fields: dict[str, Any] | None = None
    failure: str | None = None


class _Server(NamedTuple):
    """The limits and version that an engine reports on its own route."""

    engine: str | None = None
    version: str | None = None
    context_tokens: int | None = None
    pool_tokens: int | None = None


async def discover(
    client: Client, *, key: str | None, model: str | None, timeout_s: float = 5.0, optional_timeout_s: float = 3.0
) -> Discovery:
    """Returns what the target offers. Raises InputError if it cannot be reached, or if no model can be chosen."""
    if key and not key.isprintable():
        raise InputError("The API key holds a line break or another control character.")
    listing, *optional = await asyncio.gather(
        _fetch(client, "/v1/models", key, timeout_s),
        *(_fetch(client, path, key, optional_timeout_s) for path in _OPTIONAL_PATHS),
    )
    url = shown_url(client.url)
    if all(page.failure for page in (listing, *optional)):
        raise Unreachable(f"Cannot reach {url}: {listing.failure}.")
    if listing.status is not None and 300 <= listing.status < 400:
        raise InputError(
            f"{url}/v1/models answers with a redirect ({listing.status}), and none is followed. Give the final URL."
        )

    entries = {name: entry for entry in as_list(dig(listing.fields, "data")) if (name := as_name(dig(entry, "id")))}
    models = list(entries)
    model = model or _only_model(models, listing, url, key)
    entry = entries[models[0]] if len(models) == 1 else entries.get(model)
    info, old_info, props, version = (page.fields for page in optional)
    server = _sglang(info) or _sglang(old_info) or _llama(props) or _router(info) or _router(old_info) or _Server()
    return Discovery(
        models=models,
        model=model,
        context_tokens=_listed_context(entry) or server.context_tokens,
        pool_tokens=server.pool_tokens,
        engine=server.engine or _ENGINE_BY_OWNER.get(as_name(dig(entry, "owned_by"))),
        version=server.version or as_name(dig(version, "version")),
        auto_truncate=any(dig(page, "allow_auto_truncate") is True for page in (info, old_info)),
    )


async def _fetch(client: Client, path: str, key: str | None, timeout_s: float) -> _Page:
    try:
        status, body = await client.call("GET", path, key=key, timeout_s=timeout_s)
    except TimeoutError:
        return _Page(failure=f"timed out after {timeout_s:g} s")
    except (aiohttp.ClientError, ValueError) as error:
        return _Page(failure=_explain(error))
    return _Page(status, load_object(body) if status == 200 else None)


def _explain(error: Exception) -> str:
    """Describes a failure in our own words, since aiohttp's may quote a password or whatever the server sent."""
    match error:
        case aiohttp.ClientConnectorDNSError():
            return "its host name does not resolve"
        case aiohttp.ClientConnectorCertificateError():
            return "its TLS certificate is not trusted; name a private CA with ca_file in a target file"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed; does it speak plain http?"
        case aiohttp.ClientConnectorError():
            return os.strerror(error.errno).lower() if error.errno else "the connection was refused or failed"
        case ValueError():
            return "the URL is not valid, or holds a password as well as a key being given"
        case aiohttp.ClientResponseError():
            return "its reply is not HTTP"
        case _:
            return "it closed the connection without a whole reply"


def _only_model(models: list[str], listing: _Page, url: str, key: str | None) -> str:
    if len(models) == 1:
        return models[0]
    if models:
        shown = ", ".join(map(repr, models[:_MODELS_SHOWN])) + (", ..." if len(models) > _MODELS_SHOWN else "")
        raise InputError(f"{url} offers {len(models)} models: {shown}. Choose one with --model.")
    if listing.status in (401, 403):
        problem = "rejected the API key" if key else "wants an API key, and it is missing"
        raise InputError(f"{url} {problem} ({listing.status}). Name the key's variable with --api-key-env.")
    outcome = listing.failure or f"status {listing.status}"
    error = Unreachable if listing.status is None or listing.status >= 500 else InputError
    raise error(f"{url}/v1/models lists no model ({outcome}). Check the URL, or name one with --model.")


def _listed_context(entry: object) -> int | None:
    paths = (("max_model_len",), ("meta", "n_ctx"), ("context_window",), ("context_length",))
    return next((tokens for path in paths if (tokens := as_count(dig(entry, *path)))), None)


def _sglang(info: object) -> _Server | None:
    # mini_lb lists its workers. A request may land on any of them, so the smallest sets the limit.
    workers = as_list(dig(info, "prefill")) or [info]
    pool = min(filter(None, map(_sglang_pool, workers)), default=None)
    context = min(filter(None, (as_count(dig(worker, "context_length")) for worker in workers)), default=None)
    if pool is None and context is None:
        return None
    return _Server("sglang", as_name(dig(workers[0], "version")), context, pool)


def _sglang_pool(worker: object) -> int | None:
    pool = as_count(dig(worker, "max_total_num_tokens"))
    longest = as_count(dig(worker, "max_req_input_len"))
    # With context parallelism the pool is one rank's share, and a prompt may span several.
    return as_count(longest + _SGLANG_RESERVED_TOKENS) if pool and longest and longest > pool else pool


def _llama(props: object) -> _Server | None:
    context = as_count(dig(props, "default_generation_settings", "n_ctx"))
    return _Server("llama.cpp", as_name(dig(props, "build_info")), context) if context else None


def _router(info: object) -> _Server | None:
    return _Server("sglang-router") if dig(info, "router_manager") else None
