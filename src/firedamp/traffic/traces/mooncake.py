"""Reads Mooncake's traces: JSON lines, with times in milliseconds and an id for each block of a prompt."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from firedamp.spec import units
from firedamp.traffic.traces.formats import BLOCK_TOKENS, Lines, Row, register_trace_format

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=units.MAX_TOKENS)]


class _Line(msgspec.Struct):
    timestamp: float
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] = []
    chat_id: object = None


class Mooncake:
    name = "mooncake"
    description = "a Mooncake trace (JSON lines: an object on each, with no brackets around them)"

    def recognises(self, head: list[str]) -> bool:
        return head[0].lstrip().startswith("{")

    def rows(self, lines: Lines) -> Iterator[Row]:
        for line in lines:
            row = msgspec.json.decode(line.lower(), type=_Line, strict=False)
            ids, tokens = row.hash_ids, row.input_length
            if row.chat_id is not None:
                raise ValueError(
                    "'chat_id' marks a Bailian trace, whose units are not Mooncake's, and which is not read"
                )
            if ids and abs(len(ids) - tokens / BLOCK_TOKENS) > 1:
                raise ValueError(f"{len(ids)} hash_ids for {tokens} tokens; each must stand for {BLOCK_TOKENS}")
            yield Row(row.timestamp / 1000, tokens, row.output_length, ids[: tokens // BLOCK_TOKENS])


register_trace_format(Mooncake())
