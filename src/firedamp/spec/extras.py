"""Headers and body fields that a target or a tenant adds to its requests."""

import re
from collections.abc import Mapping
from string import Template

_HEADER_NAME = re.compile(r"[\w!#%&'*+.^`|~-]+", re.ASCII)
_OWN_HEADERS = ("content-length", "content-type", "transfer-encoding", "x-request-id")
_OWN_FIELDS = ("model", "messages", "prompt", "stream", "max_tokens", "max_completion_tokens")


def variables_in(value: str) -> list[str]:
    return Template(value).get_identifiers()


def merged_headers(*layers: Mapping[str, str]) -> dict[str, str]:
    """Merges layers of headers. A later one wins, whatever its letter case."""
    return dict({name.lower(): (name, value) for layer in layers for name, value in layer.items()}.values())


def check_extras(headers: Mapping[str, str], body: Mapping[str, object]) -> None:
    """Raises ValueError for a header or field that can't be added. It quotes no value, since it may be a secret."""
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("a header's name must be one word, such as X-Team")
        if name.lower() in _OWN_HEADERS:
            raise ValueError(f"the header {name} is Firedamp's to set")
        if not re.fullmatch(r"[ -~]*", value):
            raise ValueError(f"the header {name} must be one line of ASCII text")
        if not Template(value).is_valid():
            raise ValueError(f"the header {name} has a $ that opens no variable; write $$ for the sign itself")
    if len(merged_headers(headers)) < len(headers):
        raise ValueError("a header is given twice")
    if any(":" in name for name in body):  # the name is stored, and may hold the value
        raise ValueError("a body field's name holds a colon; put a space after the colon, as in {top_k: 20}")
    for name in _OWN_FIELDS:
        if name in body:
            raise ValueError(f"the body field {name!r} is Firedamp's to set")
