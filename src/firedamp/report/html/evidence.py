"""The first few requests behind each finding, with the facts that prove it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from firedamp.record.summary import Finding

MOST_REQUESTS = 3
_MOST_MARKS = 2
_MOST_LETTERS = 4000
_FACTS = ("request_id", "tenant", "prompt_tokens", "status", "first_token_s", "floor_s", "own_code", "marks")
_WORDS = ("answer", "error")  # the server's, which may hold real customers' text


class RequestEvidence(NamedTuple):
    row: dict[str, Any]
    foreign: list[dict[str, Any]]  # marks, the traceable ones first
    more_foreign: int
    words: list[str]  # lines of the answer or the error, where they were asked for


def request_evidence(
    parts: Iterable[pa.Table], findings: list[Finding], *, with_answers: bool
) -> dict[str, RequestEvidence]:
    """Finds the rows of the requests that findings name. It reads no further than the last that it needs."""
    wanted = {request for finding in findings for request in finding.requests[:MOST_REQUESTS]}
    found: dict[str, RequestEvidence] = {}
    for rows in parts if wanted else ():
        rows = rows.select([*_FACTS, *_WORDS] if with_answers else _FACTS)
        for row in rows.filter(pc.is_in(rows["request_id"], pa.array(wanted, pa.string()))).to_pylist():
            foreign = sorted((m for m in row["marks"] if not m["in_prompt"]), key=lambda m: not m["source_request"])
            words = "\n".join(filter(None, map(row.get, _WORDS)))
            if (more := len(words) - _MOST_LETTERS) > 0:
                words = f"{words[:_MOST_LETTERS]}\n[and {more:,} more characters]"
            lines = words.split("\n") if words else []
            found[row["request_id"]] = RequestEvidence(row, foreign[:_MOST_MARKS], len(foreign[_MOST_MARKS:]), lines)
        if len(found) == len(wanted):
            break
    return found
