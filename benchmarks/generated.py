"""Rows like those of a real run, made by the column, for the benchmarks of the collector and of `report`."""

import binascii
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firedamp.record.manifest import Calibration, Cost, Costs, Manifest
from firedamp.record.rows import SCHEMA, Mark, Record, to_table, with_columns
from firedamp.spec.objectives import Drift, Objective
from firedamp.spec.scenario import Phase, Scenario, Tenant
from firedamp.spec.target import Target

TENANTS = [f"tenant-{at}" for at in range(8)]
# The shares of useful, unproven, refused, leaking and lost requests.
MIXES = {
    "healthy": (0.92, 0.05, 0.03, 0, 0),
    "leaking": (0.05, 0, 0.05, 0.9, 0),
    "lost": (0.1, 0, 0, 0, 0.9),
}
_USEFUL, _UNPROVEN, _REFUSED, _LEAKING, _LOST = range(5)
_STARTED_AT = datetime(2026, 1, 1, tzinfo=UTC)


def manifest(duration_s: float) -> Manifest:
    return Manifest(
        firedamp="0",
        seed=1,
        nonce="a1b2c3d4e5",
        started_at=_STARTED_AT,
        scenario=Scenario(
            name="generated",
            tenants=[Tenant(name) for name in TENANTS],
            phases=[Phase("load", duration_s, concurrency=1)],
            objectives=[Objective(first_token_s=30, total_s=60, useful_share=0.8, leak_rate_under=0.01)],
            drift=Drift(),
        ),
        target=Target(url="http://127.0.0.1:1", model="m", context_tokens=1 << 17, pool_tokens=1 << 18),
        served_models=["m"],
        costs=Costs({name: Cost() for name in TENANTS}, estimated=False, error_share=0.005),
        calibration=Calibration({1000: 0.03, 100_000: 2.01}, 0.01),
    )


def _record(tenant: str, kind: int) -> Record:
    record = Record(
        number=0,
        request_id="",
        document=0,
        role="workload",
        tenant=tenant,
        group=tenant,
        phase="load",
        worker=0,
        blocks=1,
        prompt_tokens=0,
        new_tokens=0,
        output_tokens=64,
        deadline_s=120,
    )
    if kind == _REFUSED:
        record.ending, record.status, record.refusal = "replied", 503, "overload"
        record.error = "The server is overloaded. Please try again later."
    elif kind != _LOST:
        record.ending, record.status, record.finish_reason, record.server_model = "replied", 200, "length", "m"
        record.answer = "The quiet fenmarow leans on a tolvabeck. " * 6
        record.answer_chars, record.server_output_tokens, record.own_code = len(record.answer), 64, kind == _USEFUL
        source = TENANTS[TENANTS.index(tenant) - 1] if kind == _LEAKING else tenant
        record.marks = [Mark(f"{source}-dye{at}", "dye", source, None, source == tenant) for at in range(4)]
        record.marks += [Mark("", name, source, "", source == tenant) for name in ("code", "ticket")]
    return record


_KINDS = to_table([_record(tenant, kind) for kind in range(5) for tenant in TENANTS])


def _hex(random: np.random.Generator, count: int, letters: int) -> pa.Array:
    digits = pa.py_buffer(binascii.hexlify(random.bytes(count * letters // 2)))
    return pa.Array.from_buffers(pa.binary(letters), count, [None, digits]).cast(pa.string())


def _with_fresh_codes(rows: pa.Table, random: np.random.Generator) -> pa.Table:
    lists = rows["marks"].combine_chunks()
    fields = dict(zip(lists.type.value_type.names, lists.values.flatten(), strict=True))
    is_dye, requests = pc.equal(fields["kind"], "dye"), rows["request_id"].take(pc.list_parent_indices(lists))
    fields["text"] = pc.if_else(is_dye, fields["text"], _hex(random, len(is_dye), 16))
    fields["source_request"] = pc.if_else(is_dye, fields["source_request"], requests.combine_chunks())
    marks = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return with_columns(rows, marks=pa.ListArray.from_arrays(lists.offsets, marks, SCHEMA.field("marks").type))


def requests(first: int, count: int, rate: float, mix: str = "healthy") -> tuple[pa.Table, pa.Table]:
    """Their intents and their results. Prompts are of 200 to 100,000 tokens, and an answer takes about 4 s."""
    random, numbers = np.random.default_rng(first), np.arange(first, first + count)
    kinds, tenants = random.choice(5, count, p=MIXES[mix]), random.integers(len(TENANTS), size=count)
    tokens = np.exp(random.uniform(np.log(200), np.log(100_000), count)).astype(np.int64)
    planned = {
        "number": numbers,
        "document": numbers,
        "request_id": pc.binary_join_element_wise("r", pa.array(numbers).cast(pa.string()), ""),
        "blocks": tokens // 128,
        "prompt_tokens": tokens,
        "new_tokens": tokens,
        "due_s": numbers / rate,
        "sent_s": numbers / rate,
    }
    answered = np.where(np.isin(kinds, (_REFUSED, _LOST)), np.nan, 1)
    first_token_s = (tokens / 50_000 + 0.01) * (1 + random.lognormal(-1, 1, count))
    total_s = np.where(kinds == _REFUSED, 0.02, first_token_s + random.uniform(1, 6, count))
    results = with_columns(
        _KINDS.take(kinds * len(TENANTS) + tenants),
        **planned,
        sent_at=(1e6 * (_STARTED_AT.timestamp() + numbers / rate)).astype(np.int64),
        late_s=random.exponential(0.002, count),
        first_token_s=first_token_s * answered,
        last_token_s=total_s * answered,
        total_s=np.where(kinds == _LOST, np.nan, total_s),
        server_prompt_tokens=tokens * answered,
        server_request_id=_hex(random, count, 32),
    )
    intents = with_columns(_KINDS.take(_LOST * len(TENANTS) + tenants), **planned)
    return intents, _with_fresh_codes(results, random)
