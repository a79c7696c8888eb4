"""Asks a target which models it serves and what their limits are, on the pages that the engines' profiles name."""

import asyncio
from typing import Any, NamedTuple

import msgspec

from firedamp.spec.errors import InputError, Unreachable
from firedamp.spec.redaction import shown_url
from firedamp.spec.urls import route
from firedamp.wire import engine
from firedamp.wire.client import Client
from firedamp.wire.engine_profile import BASE_MODEL, EngineProfile, Stated, owned_by, profiles
from firedamp.wire.http.errors import TransportError
from firedamp.wire.values import as_count, as_list, as_name, dig, load_object

_VERSION_PATH = "/version"
_OPTIONAL_PATHS = tuple(dict.fromkeys([*(path for each in profiles() for path in each.info_paths), _VERSION_PATH]))
_MODELS_SHOWN = 20


class Discovery(msgspec.Struct):
    models: list[str]
    model: str
    context_tokens: int | None = None
    pool_tokens: int | None = None
    engine: str | None = None
    version: str | None = None
    auto_truncate: bool = False
    single_server: bool = False
    adapters: dict[str, dict[str, object]] = {}  # of the model: by name, the fields that choose each


class _Page(NamedTuple):
    status: int | None = None
    body: bytes = b""  # only of a 200
    failure: str | None = None

    @property
    def fields(self) -> dict[str, Any] | None:
        return load_object(self.body)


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
            f"{route(url, '/v1/models')} answers with a redirect ({listing.status}), and none is followed. "
            "Give the final URL."
        )

    entries = {name: entry for entry in as_list(dig(listing.fields, "data")) if (name := as_name(dig(entry, "id")))}
    models = list(entries)
    parents = {name: as_name(dig(entry, "parent")) for name, entry in entries.items()}
    model = model or _only_model([name for name in models if parents[name] not in models] or models, listing, url, key)
    entry = entries[models[0]] if len(models) == 1 else entries.get(model)
    owner, pages = owned_by(dig(entry, "owned_by")), dict(zip(_OPTIONAL_PATHS, optional, strict=True))
    if owner and owner.info_within_s and not any(pages[path].body for path in owner.info_paths):
        late = [path for path in owner.info_paths if pages[path].failure]
        again = await asyncio.gather(*(_fetch(client, path, key, owner.info_within_s) for path in late))
        pages.update(zip(late, again, strict=True))
    teller, info = _stated_in(pages)
    context = _listed_context(entry) or _listed_context(entries.get(as_name(dig(entry, "parent")) or ""))
    context, pool = context or info.context_tokens, info.pool_tokens
    if not (pool or listing.failure):
        metrics = await _fetch(client, engine.metrics_path(listing.fields), key, optional_timeout_s)
        gauged_by, gauged = _gauged_in(metrics.body, model)
        teller, context, pool = teller or gauged_by, context or gauged.context_tokens, gauged.pool_tokens
        if gauged_by and gauged_by.pool_holds_context and (pool or 0) < (context or 0):
            pool = None
    teller = teller or owner
    base, choose = parents.get(model) or model, (teller or EngineProfile("")).choose_adapter
    adapters = {name: choose(base, name) for name in models if parents[name] == base != name}
    adapters |= {BASE_MODEL: {"model": base}} if adapters else {}
    if teller and teller.adapters_path:
        listed = await _fetch(client, teller.adapters_path, key, optional_timeout_s)
        adapters = teller.read_adapters(dig(load_object(b'{"all":%b}' % listed.body), "all"))
    return Discovery(
        adapters=adapters,
        models=models,
        model=model,
        context_tokens=context,
        pool_tokens=pool,
        engine=teller.name if teller else None,
        version=info.version or as_name(dig(pages[_VERSION_PATH].fields, "version")),
        auto_truncate=info.auto_truncate,
        single_server=info.single_server,
    )


async def _fetch(client: Client, path: str, key: str | None, timeout_s: float) -> _Page:
    try:
        status, body = await client.call("GET", path, key=key, timeout_s=timeout_s)
    except TimeoutError:
        return _Page(failure=f"timed out after {timeout_s:g} s")
    except TransportError as error:
        return _Page(failure=str(error))
    except ValueError:
        return _Page(failure="the URL is not valid")
    return _Page(status, body if status == 200 else b"")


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
    raise error(f"{route(url, '/v1/models')} lists no model ({outcome}). Check the URL, or name one with --model.")


def _listed_context(entry: object) -> int | None:
    """Of several figures it takes the largest, since an answer is surely wrong only beyond them all."""
    stated = (as_count(dig(entry, *profile.context_field)) for profile in profiles() if profile.context_field)
    return max(filter(None, stated), default=None)


def _stated_in(pages: dict[str, _Page]) -> tuple[EngineProfile | None, Stated]:
    """Returns the engine whose own page is among these, and what it states. One that states something comes first."""
    found = [
        (profile, stated)
        for profile in profiles()
        for path in profile.info_paths
        if (stated := profile.read_info(pages[path].fields))
    ]
    return max(found, key=lambda each: any(each[1])) if found else (None, Stated())


def _gauged_in(metrics: bytes, model: str) -> tuple[EngineProfile | None, Stated]:
    for profile in profiles():
        gauges = engine.samples_in(metrics, engine.lines_of([profile.limit_gauges])) if profile.limit_gauges else []
        if gauges and (stated := profile.read_limits(gauges, model)):
            return profile, stated
    return None, Stated()
