"""Calls an engine's other routes: its metrics, its health, and its hooks to abort work or drop the cache."""

import contextlib
import re
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from firedamp.wire.client import Client

_KV_USE = re.compile(rb"^(?:sglang[:_]token_usage|vllm[:_](?:kv|gpu)_cache_usage_perc)[{ ].*$", re.MULTILINE)
_REQUESTS = re.compile(
    rb"^(?:sglang[:_]num_\w*(?:running|queue)_reqs|vllm[:_]num_requests_(?:running|waiting)"
    rb"|llamacpp[:_]requests_(?:processing|deferred))[{ ].*$",
    re.MULTILINE,
)
_NOT_BUCKETS = re.compile(rb"^[a-zA-Z_:][\w:]*+(?<!_bucket)[{ ].*$", re.MULTILINE)
_MOST_SAMPLES = 2000
_HOOK_TIMEOUT_S = 30


class Hook(NamedTuple):
    path: str
    query: str = ""
    body: dict[str, bool] | None = None


async def _call(client: Client, method: str, path: str, key: str | None) -> tuple[int | None, bytes]:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        return await client.call(method, path, key=key)
    return None, b""


async def is_healthy(client: Client, key: str | None) -> bool:
    """Asks the server's health route. One that has no such route counts as healthy once it answers at all."""
    return (await _call(client, "GET", "/health", key))[0] in (200, 204, 404)


async def metrics_page(client: Client, key: str | None) -> tuple[int | None, bytes]:
    return await _call(client, "GET", "/metrics", key)


def samples_in(page: bytes, lines: re.Pattern[bytes] = _NOT_BUCKETS) -> list[Sample]:
    samples: list[Sample] = []
    for line in lines.findall(page)[:_MOST_SAMPLES]:
        with contextlib.suppress(ValueError, IndexError):
            families = text_string_to_metric_families(line.decode(errors="replace"))
            samples += [sample for family in families for sample in family.samples]
    return samples


def kv_use_in(page: bytes) -> float | None:
    """Returns the use, from 0 to 1, of the fullest KV pool on a metrics page."""
    return max((sample.value for sample in samples_in(page, _KV_USE) if 0 <= sample.value <= 1), default=None)


async def kv_use(client: Client, key: str | None) -> float | None:
    return kv_use_in((await metrics_page(client, key))[1])


async def requests_held(client: Client, key: str | None) -> int | None:
    _, page = await metrics_page(client, key)
    gauges = [sample.value for sample in samples_in(page, _REQUESTS) if 0 <= sample.value < 1e9]
    return round(sum(gauges)) if gauges else None


async def find_hook(client: Client, hooks: tuple[Hook, ...], key: str | None) -> Hook | None:
    """Finds which of these hooks the engine has with OPTIONS, which triggers nothing but shows if a route exists."""
    absent, _ = await _call(client, "OPTIONS", "/firedamp-asks-for-no-such-route", key)
    for hook in hooks:
        if (await _call(client, "OPTIONS", hook.path, key))[0] not in (absent, None):
            return hook
    return None


async def call_hook(client: Client, hook: Hook, key: str | None) -> tuple[bool, str]:
    """Calls a hook, and returns whether the engine says that it succeeded, and its reply."""
    try:
        status, body = await client.call(
            "POST", hook.path + hook.query, key=key, json=hook.body, timeout_s=_HOOK_TIMEOUT_S
        )
    except (aiohttp.ClientError, TimeoutError) as error:
        return False, type(error).__name__
    declined = re.search(rb'"success"\s*:\s*false', body)
    return status == 200 and not declined, " ".join([str(status), *body.decode(errors="replace").split()])
