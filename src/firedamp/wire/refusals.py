"""Names the cause of a refusal, who refused, and how long they ask us to wait.

A status alone misleads: routers wrap an engine's 400 in a 500, streams carry errors under a 200, and hosted gateways
refuse an oversized prompt as a rate limit. So plain statuses are believed first, then the wording, then the rest.
The body is read as text, because some routers send errors that are not JSON, or JSON inside a JSON string.
"""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal

Cause = Literal[
    "length",
    "body_size",
    "rate_limit",
    "credentials",
    "overload",
    "gateway_timeout",
    "abort",
    "server",
    "transport",
    "request",
]
Refuser = Literal["engine", "gateway"]

# An error states its reason early. What follows may be an echo of the prompt.
_READ_CHARS = 4096

_CODE = re.compile(r"""["'](?:code|status|status_code)["']\s*:\s*["']?([45]\d\d)\b""")

_BAD_REQUEST = re.compile(r"""["']type["']\s*:\s*["'](invalid_request|bad_?request)""")
_OVERLOAD = re.compile(r"queue is full|queue full|overloaded")

# In order: a rate limit may speak of too many tokens, and a length error of a request that is too large.
_BY_WORDING: tuple[tuple[Cause, re.Pattern[str]], ...] = (
    ("rate_limit", re.compile(r"rate[ _-]?limit|too many requests|tokens per (min|day)|insufficient_quota")),
    (
        "length",
        re.compile(
            r"maximum (allowed|context|model|sequence) length|context[ _]length[ _]exceeded|exceed_context_size"
            r"|(exceed|longer than|larger than)[^.]{0,60}(context[ _](length|size|window)|max_model_len|max_seq_len)"
            r"|(prompt|input) is too long|context ?window ?exceeded"
        ),
    ),
    ("body_size", re.compile(r"(entity|payload|body|content) (is )?too large|length limit exceeded")),
    ("overload", _OVERLOAD),
    ("credentials", re.compile(r"(invalid|incorrect)[ _]api[ _]key|authentication_error|unauthorized")),
    ("abort", re.compile(r"aborted by|request (was )?aborted|abort request")),
    ("gateway_timeout", re.compile(r"gateway time-?out")),
    # These come as 503, but less load would not cure them.
    ("server", re.compile(r"no available (servers|\w+ workers)|no healthy upstream|loading model")),
)

# In order: a gateway that passes an engine's words on adds its own around them. OpenAI and Dynamo's front end open
# their length error as vLLM does, and neither says what stands behind it.
_REFUSER_BY_WORDING: tuple[tuple[Refuser | None, re.Pattern[str]], ...] = (
    (None, re.compile(r"your messages resulted in|context_length_exceeded")),
    (
        "engine",
        re.compile(
            r"longer than the model's context length|exceeds the maximum allowed length|the request queue is full"
            r"|model's maximum context length|maximum model length|aborted by abortreq"
            r"|exceed_context_size|exceeds the available context size|loading model"
        ),
    ),
    (
        "gateway",
        re.compile(
            r"<html|<!doctype html|endpoint's maximum context length"  # nginx, Cloudflare and their like; OpenRouter
            r"|_pre_call_checks|no deployments available|budget has been exceeded|rate limit exceeded for"  # LiteLLM
            r"|no healthy upstream|upstream connect error|upstream request timeout|local_rate_limited"  # Envoy
            r"|no available (servers|\w+ workers)"  # sglang-router
        ),
    ),
)

_BY_STATUS: dict[int, Cause] = {
    401: "credentials",
    403: "credentials",
    408: "gateway_timeout",
    413: "body_size",
    429: "rate_limit",
    499: "abort",
    503: "overload",
    504: "gateway_timeout",
    524: "gateway_timeout",
    529: "overload",
}


def classify(status: int, error: str) -> Cause:
    """Returns the cause of a refusal with this status and error body. Under a 2xx, the error's own code counts."""
    wording = error[:_READ_CHARS].lower()
    if 200 <= status < 300:
        code = _CODE.search(wording)
        status = int(code[1]) if code else 400 if _BAD_REQUEST.search(wording) else 500
    if 300 <= status < 400:
        return "request"
    if status == 401:
        return "credentials"
    if status == 429:
        return "overload" if _OVERLOAD.search(wording) else "rate_limit"
    for cause, pattern in _BY_WORDING:
        if pattern.search(wording):
            return cause
    return _BY_STATUS.get(status, "request" if 400 <= status < 500 else "server")


def refused_by(status: int, error: str) -> Refuser | None:
    """Returns who refused, where the error's shape or wording tells. Engines cap no body, and time nothing out."""
    wording = error[:_READ_CHARS].lower()
    for refuser, pattern in _REFUSER_BY_WORDING:
        if pattern.search(wording):
            return refuser
    return "gateway" if status == 413 or classify(status, error) in ("body_size", "gateway_timeout") else None


def retry_after_s(value: str, server_date: str, now: datetime | None) -> float | None:
    """Reads a Retry-After header. A date counts from the server's own Date header, since our clocks may differ."""
    if seconds := re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value.strip()):
        return float(seconds[0])
    until, since = _date(value), _date(server_date) or now
    return max(0.0, (until - since).total_seconds()) if until and since else None


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
