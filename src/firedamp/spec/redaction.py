"""Cuts keys, and the stated values that may be secrets, from text that a server sends back."""

import json
import re
from urllib.parse import quote, unquote

from firedamp.spec.harmless import HIDDEN, is_common_word

_SHORTEST_SECRET = 4  # a placeholder such as "x" would be found in any text
_SHORTEST_DISTINCT = 8  # a shorter value may well be part of another word
_SEPARATORS = re.compile(r"""[\s;,=:"'{}\[\]]+""")


class Redactor:
    def __init__(self) -> None:
        self._stand_ins: dict[str, str] = {}  # by secret, with the longest first so that none is cut in part

    def add_key(self, key: str) -> None:
        self._add(key, "[key]")

    def add_value(self, value: str) -> None:
        if value not in self._stand_ins and not is_common_word(value):
            self._add(value, HIDDEN)

    def add_header(self, value: str) -> None:
        """Adds a header's value and its longer parts, since a server may quote one cookie, or what follows "Bearer"."""
        parts = [part for part in _SEPARATORS.split(value) if len(part) >= _SHORTEST_DISTINCT]
        for text in value, value.rpartition(" ")[2], *parts:
            self.add_value(text)

    def allow_parts_of(self, name: str) -> None:
        """Stops cutting the values, though not the keys, that are part of a name which is shown anyway."""
        self._stand_ins = {
            secret: stand_in for secret, stand_in in self._stand_ins.items() if stand_in != HIDDEN or secret not in name
        }

    def holds_key(self, text: str) -> bool:
        return any(stand_in != HIDDEN and secret in text for secret, stand_in in self._stand_ins.items())

    def redact(self, text: str) -> str:
        for secret, stand_in in self._stand_ins.items():
            if secret in text:
                whole_word = stand_in == HIDDEN and len(secret) < _SHORTEST_DISTINCT
                pattern = rf"(?<!\w){re.escape(secret)}(?!\w)" if whole_word else re.escape(secret)
                text = re.sub(pattern, stand_in, text)
        return text

    def _add(self, secret: str, stand_in: str) -> None:
        if len(secret) < _SHORTEST_SECRET or self._stand_ins.get(secret) == stand_in:
            return
        escaped = json.dumps(secret)[1:-1]
        spellings = secret, escaped, escaped.replace("/", r"\/"), quote(secret, safe=""), unquote(secret)
        found = self._stand_ins | dict.fromkeys(spellings, stand_in)
        self._stand_ins = dict(sorted(found.items(), key=lambda item: -len(item[0])))
