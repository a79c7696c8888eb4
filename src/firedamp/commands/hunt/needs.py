"""Says in words what an episode has beyond plain requests in turn. Once it is shrunk, that is what its fault needs."""

from collections import Counter
from collections.abc import Iterator

from firedamp.record.hunt import Geometry
from firedamp.spec.episode import SHORT_OUTPUT_TOKENS, SHORT_PROMPT_TOKENS, Episode, Event, Request
from firedamp.spec.text import seconds

_LONG = 3  # times the shortest prompt
_NEAR_TOKENS = 8
_PREFILL_SLACK = 1.2


def needs(episode: Episode, geometry: Geometry) -> dict[str, str]:
    """Returns the words for each feature, by a name that is the same in any episode that has it."""
    found: dict[str, str] = {}
    requests = episode.requests
    own = [event.request for event in episode.sends.values() if not event.retry_of]
    for prefix, users in Counter(request.prefix for request in own).items():
        if prefix and users > 1:
            found["prefix"] = f"a shared prefix of {_length(episode.prefixes[prefix], geometry)}"
    for request in own:
        found = dict(_of_request(request, episode.prefixes.get(request.prefix or "", 0), geometry)) | found
    for event in episode.events:
        if event.cancel:
            stage, words = _of_cancel(event, requests[event.cancel], geometry)
            found.setdefault(f"cancel in {stage}", words)
        elif event.retry_of:
            soon = event.after == event.retry_of and event.stage == "ended"
            found.setdefault("retry", f"a retry {_after(event.wait_s)}" if soon else "the same request again")
    if len({request.tenant for request in own}) > 1:
        found["tenants"] = "requests of different tenants"
    if (at_once := _most_at_once(episode)) > 1:
        found["overlap"] = f"{at_once} requests that overlap"
    if episode.fault:
        found[str(episode.fault)] = f"the fault {episode.fault}"
    return found


def _after(wait_s: float) -> str:
    return f"{_time(wait_s)} later" if wait_s else "at once"


def _time(wait_s: float) -> str:
    return f"{wait_s * 1000:.0f} ms" if wait_s < 1 else seconds(wait_s)


def _length(tokens: int, geometry: Geometry) -> str:
    page = geometry.page_tokens or 1
    if page == 1 or tokens % page:
        return f"{tokens:,} tokens"
    return "one page" if tokens == page else f"{tokens // page:,} whole pages"


def _of_request(request: Request, prefix_tokens: int, geometry: Geometry) -> Iterator[tuple[str, str]]:
    page = geometry.page_tokens or 1
    offset = (request.prompt_tokens + page // 2) % page - page // 2
    if page > 2 * _NEAR_TOKENS and abs(offset) <= _NEAR_TOKENS:
        where = (
            f"{abs(offset)} token{'s' * (abs(offset) > 1)} {'after' if offset > 0 else 'before'}" if offset else "on"
        )
        yield "page edge", f"a prompt that ends {where} a page's edge"
    if request.prompt_tokens - prefix_tokens > _LONG * SHORT_PROMPT_TOKENS:
        yield "long prompt", f"a prompt of {request.prompt_tokens:,} tokens"
    options = {
        "long answer": request.output_tokens > SHORT_OUTPUT_TOKENS and f"an answer of {request.output_tokens} tokens",
        "choices": request.choices > 1 and f"a request for {request.choices} choices",
        "logprobs": request.logprobs and "log-probabilities",
        "stop": request.stop and f"a stop string that is {'hit' if request.stop == 'hit' else 'nearly hit'}",
        "slow reader": request.slow_reader and "a slow reader",
        "tools": request.tools and "tools",
        "unstreamed": not request.stream and "an unstreamed request",
        "unpadded": not request.padded and "an answer that may end by itself",
        "API": request.api and f"the {request.api} API",
        "model": (request.model or request.adapter) and f"a request to {request.model or request.adapter}",
    }
    yield from ((name, str(words)) for name, words in options.items() if words)


def _of_cancel(event: Event, request: Request, geometry: Geometry) -> tuple[str, str]:
    if event.in_upload:
        return "upload", "a cancel during an upload"
    if event.after:
        return "another's time", f"a cancel {_time(event.wait_s)} after another request is {event.stage}"
    if event.stage == "sent" and event.wait_s <= _PREFILL_SLACK * geometry.prefill_s(request.prompt_tokens):
        return "prefill", f"a cancel {_time(event.wait_s)} into a prefill"
    return "decode", f"a cancel {_time(event.wait_s)} after {'the send' if event.stage == 'sent' else 'a first token'}"


def _most_at_once(episode: Episode) -> int:
    """Counts the requests of the largest group in which none waits for the end of another."""
    follows: dict[str, str | None] = {}  # by request: the last whose end it must wait for
    for name, event in episode.sends.items():
        follows[name] = event.after if event.stage == "ended" else follows.get(event.after or "")
    return max(Counter(follows.values()).values())
