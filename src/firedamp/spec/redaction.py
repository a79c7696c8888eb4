"""Lists the header values, body values and parts of a URL that may be stored and shown, and cuts the rest.

A name can't tell whether its value is a secret, so whatever is not listed here is treated as one.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, unquote_plus, unquote_to_bytes, urlsplit

HIDDEN = "[hidden]"

_REFERENCE = re.compile(r"((?i:bearer|basic|token) )?\$(\w+|\{\w+\})", re.ASCII)
_SEGMENT = re.compile(
    r"|v\d{1,2}((alpha|beta)\d?)?|api|openai|anthropic|inference|serve|llm|models|deployments"
    r"|chat|completions|messages|responses"
)
_PARAMETER = re.compile(r"api-version=(\d{4}-\d\d-\d\d(-preview)?|preview|latest|v\d)")
_STANDARD_HEADERS = ("accept", "accept-encoding", "anthropic-version", "host", "user-agent")
_SAMPLING_FIELD = re.compile(
    r"temperature|top_[akp]|min_p|typical_p|(frequency|presence|repetition|repeat|length)_penalty|seed|n|best_of"
    r"|min_tokens|(top_|prompt_)?logprobs|logit_bias|stop_token_ids|truncate_prompt_tokens|priority"
)
# Settings' usual words, then those that the record needs to keep: finish reasons, and the prefixes of engines' metrics.
_WORD = re.compile(
    r"|true|false|auto|none|minimal|low|medium|high|enabled|disabled|default|text|json_object"
    r"|stop|length|abort|error|tool_calls|content_filter|vllm|sglang|llamacpp"
)
_SHORTEST_SECRET = 4  # a placeholder such as "x" would be found in any text
_SHORTEST_DISTINCT = 8  # a shorter value may well be part of another word
_SEPARATORS = re.compile(r"""[\s;,=:"'{}\[\]]+""")


def is_common_word(text: str) -> bool:
    return bool(_WORD.fullmatch(text))


def is_reference(value: str) -> bool:
    """Whether a header's value is one $VARIABLE, with at most a scheme such as Bearer before it."""
    return bool(_REFERENCE.fullmatch(value))


def is_public_header(name: str, value: str) -> bool:
    """Whether a header is known to be no credential."""
    return name.lower() in _STANDARD_HEADERS and "$" not in value


def shown_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value if is_reference(value) or is_public_header(name, value) else HIDDEN
        for name, value in headers.items()
    }


def shown_url(url: str) -> str:
    """The URL with only the well-known parts of its path and query, and without a user name or fragment."""
    parts = urlsplit(url.strip())
    path = "/".join(segment if _SEGMENT.fullmatch(segment) else HIDDEN for segment in parts.path.split("/"))
    query = "&".join(each if _PARAMETER.fullmatch(each) else HIDDEN for each in parts.query.split("&") if each)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}?{query}".removesuffix("?")


def with_public_query(url: str) -> str:
    """The URL with only those parameters that are known to be no credential."""
    address, _, query = url.partition("?")
    return f"{address}?{'&'.join(filter(_PARAMETER.fullmatch, query.split('&')))}".removesuffix("?")


def hidden_parts(url: str) -> Iterator[str]:
    """The path segments and query values that may be secrets, each also as it is sent and as a server reads it."""
    parts = urlsplit(url)
    yield from (segment for segment in parts.path.split("/") if not _SEGMENT.fullmatch(segment))
    for parameter in parts.query.split("&"):
        if not _PARAMETER.fullmatch(parameter):
            name, _, value = parameter.partition("=")
            value = value if value.strip("=") else name  # a bare token, perhaps with base64's padding
            yield from (value, unquote_plus(value), re.sub(r"%\w\w|[^+=;]", _as_sent, value))


def _as_sent(character: re.Match[str]) -> str:
    """yarl escapes only what a query can't hold, and undoes other escapes."""
    return quote(unquote_to_bytes(character[0]), safe="?/:@!$'()*,")


def shown_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """The body's names and structure, with only its public values."""
    return {field: _shown(field, value) for field, value in body.items()}


def hidden_values(field: str, value: Any) -> Iterator[str]:
    """The text of each value within one body field that is not known to be public."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from hidden_values(field, item)
    elif not _is_public(field, value):
        yield str(value)


def public_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are known to hold no credential."""
    return {field: value for field, value in body.items() if not any(hidden_values(field, value))}


def _shown(field: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shown(field, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_shown(field, item) for item in value]
    return value if _is_public(field, value) else HIDDEN


def _is_public(field: str, value: object) -> bool:
    if isinstance(value, str):
        return is_common_word(value)
    return value is None or isinstance(value, bool) or bool(_SAMPLING_FIELD.fullmatch(field))


class Redactor:
    """Cuts keys, and the stated values that may be secrets, from text that a server sends back."""

    def __init__(self) -> None:
        self._placeholders: dict[str, str] = {}  # by secret, with the longest first so that none is cut in part

    def add_key(self, key: str) -> None:
        self._add(key, "[key]")

    def add_value(self, value: str) -> None:
        if value not in self._placeholders and not is_common_word(value):
            self._add(value, HIDDEN)

    def add_header(self, value: str) -> None:
        """Adds a header's value and its longer parts, since a server may quote one cookie, or what follows "Bearer"."""
        parts = [part for part in _SEPARATORS.split(value) if len(part) >= _SHORTEST_DISTINCT]
        for text in value, value.rpartition(" ")[2], *parts:
            self.add_value(text)

    def allow_parts_of(self, name: str) -> None:
        """Stops cutting the values, though not the keys, that are part of a name which is shown anyway."""
        self._placeholders = {
            secret: placeholder
            for secret, placeholder in self._placeholders.items()
            if placeholder != HIDDEN or secret not in name
        }

    def holds_key(self, text: str) -> bool:
        return any(placeholder != HIDDEN and secret in text for secret, placeholder in self._placeholders.items())

    def redact(self, text: str) -> str:
        for secret, placeholder in self._placeholders.items():
            if secret in text:
                whole_word = placeholder == HIDDEN and len(secret) < _SHORTEST_DISTINCT
                pattern = rf"(?<!\w){re.escape(secret)}(?!\w)" if whole_word else re.escape(secret)
                text = re.sub(pattern, placeholder, text)
        return text

    def _add(self, secret: str, placeholder: str) -> None:
        if len(secret) < _SHORTEST_SECRET or self._placeholders.get(secret) == placeholder:
            return
        escaped = json.dumps(secret)[1:-1]
        spellings = secret, escaped, escaped.replace("/", r"\/"), quote(secret, safe=""), unquote(secret)
        found = self._placeholders | dict.fromkeys(spellings, placeholder)
        self._placeholders = dict(sorted(found.items(), key=lambda item: -len(item[0])))
