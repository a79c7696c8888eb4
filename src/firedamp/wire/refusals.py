"""Names the cause of a refusal.

A status alone misleads: routers wrap an engine's 400 in a 500, streams carry errors under a 200, and hosted gateways
refuse an oversized prompt as a rate limit. So plain statuses are believed first, then the wording, then the rest.
The body is read as text, because some routers send errors that are not JSON, or JSON inside a JSON string.
"""

import re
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

# An error states its reason early. What follows may be an echo of the prompt.
_READ_CHARS = 4096

_CODE = re.compile(r"""["'](?:code|status|status_code)["']\s*:\s*["']?([45]\d\d)\b""")

_OVERLOAD = re.compile(r"queue is full|queue full|overloaded")

# In order: a rate limit may speak of too many tokens, and a length error of a request that is too large.
_BY_WORDING: tuple[tuple[Cause, re.Pattern[str]], ...] = (
    ("rate_limit", re.compile(r"rate[ _-]?limit|too many requests|tokens per (min|day)|insufficient_quota")),
    (
        "length",
        re.compile(
            r"maximum (allowed|context|model|sequence) length|context[ _]length[ _]exceeded|exceed_context_size"
            r"|(exceed|longer than|larger than)[^.]{0,60}(context[ _](length|size|window)|max_model_len|max_seq_len)"
            r"|(prompt|input) is too long"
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
    """The cause of a refusal with this status and error body. Under a 2xx, the error's own code stands in."""
    wording = error[:_READ_CHARS].lower()
    if 200 <= status < 300:
        code = _CODE.search(wording)
        status = int(code[1]) if code else 500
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
