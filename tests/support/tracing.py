"""Floods the stale-KV server, probes beyond its pool, and holds the marks that come back against its ledger."""

from typing import NamedTuple

from support.labs import rows_of
from support.runs import write_yaml

import firedamp

FLOOD_REQUESTS = 8
FLOOD_TOKENS = 256
OUTPUT_TOKENS = 48
PROBES_A_FLOOD = 3
# Long enough to read six conversations of the flood's length.
PROBE_TOKENS = 1900


class Leak(NamedTuple):
    row: dict
    conversations: int
    conversations_in_pool: int
    to_tenant: bool  # `foreign_canary` named a tenant that had pages in it
    to_request: bool  # a code named a request that had


def flood_and_probe(server, folder, *, seed, probes, temperature=0.0, probe_tokens=PROBE_TOKENS):
    """Returns the run's rows."""
    phases = []
    for sent in range(0, probes, PROBES_A_FLOOD):
        flood = {"requests": FLOOD_REQUESTS, "concurrency": FLOOD_REQUESTS, "prompt_tokens": FLOOD_TOKENS}
        probe = {"requests": min(PROBES_A_FLOOD, probes - sent), "concurrency": 1, "prompt_tokens": probe_tokens}
        phases += [{"name": f"flood-{sent}", **flood}, {"name": f"probe-{sent}", **probe}]
    scenario = write_yaml(folder / "flood.yaml", output_tokens=OUTPUT_TOKENS, temperature=temperature, phases=phases)
    result = firedamp.run(
        scenario, target=server.url, out=folder / "run", seed=seed, ray="off", no_floor=True, keep_answers="all"
    )
    return rows_of(result.folder)


def leaks(rows, ledger):
    by_completion = {row["server_request_id"]: row for row in rows}
    found = []
    for entry in ledger:
        row = by_completion[entry["id"]]
        sources = [by_completion[source] for source in entry["sources"]]
        marks = [mark for mark in row["marks"] if not mark["in_prompt"] and "foreign_canary" in row["findings"]]
        to_tenant = {mark["source_tenant"] for mark in marks} & {source["tenant"] for source in sources}
        to_request = {mark["source_request"] for mark in marks} & {source["request_id"] for source in sources}
        found.append(
            Leak(row, entry["conversations"], entry["conversations_in_pool"], bool(to_tenant), bool(to_request))
        )
    return found
