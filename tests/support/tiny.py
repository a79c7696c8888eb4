"""Small manifests and records, written out by hand."""

import itertools
from datetime import UTC, datetime

from firedamp.judge.inference import with_inferred
from firedamp.judge.outcomes import judge, with_floor
from firedamp.judge.tally import Tally
from firedamp.judge.verdict import summarise
from firedamp.record.manifest import Calibration, Cost, Costs, Manifest
from firedamp.record.rows import Record, to_table
from firedamp.spec.scenario import Phase, Scenario, Tenant
from firedamp.spec.target import Target

NOW = datetime(2026, 1, 1, tzinfo=UTC)
TENANTS = [Tenant("ann", org="acme"), Tenant("amy", org="acme"), Tenant("bob", weight=2)]
_numbers = itertools.count(0, 2)


def scenario(**fields):
    return Scenario(**{"name": "tiny", "tenants": TENANTS, "phases": [Phase("load", 10, concurrency=1)]} | fields)


def manifest(**fields):
    """A finished run, on a target that takes 10 ms plus 1 s for each 10,000 tokens."""
    defaults = {
        "firedamp": "0",
        "seed": 1,
        "nonce": "a1b2c3d4e5",
        "started_at": NOW,
        "ended_at": NOW,
        "scenario": scenario(),
        "target": Target(url="http://127.0.0.1:1", model="m", context_tokens=100_000, pool_tokens=60_000),
        "padding": ["min_tokens"],
        "padding_proven": True,
        "served_models": ["m"],
        "costs": Costs({tenant.name: Cost() for tenant in TENANTS}, estimated=False, error_share=0.005),
        "calibration": Calibration({1000: 0.11, 10_000: 1.01}, 0.01),
    }
    return Manifest(**defaults | fields)


def record(**fields):
    """An innocent request, unless the fields say otherwise."""
    number, tokens = next(_numbers), fields.get("prompt_tokens", 10_000)
    defaults = {
        "number": number,
        "request_id": f"r{number}",
        "document": number,
        "role": "workload",
        "tenant": "ann",
        "worker": 0,
        "blocks": 1,
        "prompt_tokens": tokens,
        "new_tokens": tokens,
        "output_tokens": 64,
        "ending": "replied",
        "status": 200,
        "finish_reason": "stop",
        "first_token_s": tokens / 10_000 + 0.01,
        "total_s": tokens / 10_000 + 1,
        "server_model": "m",
        "answer_chars": 100,
        "own_code": True,
    }
    return Record(**defaults | fields)


SILENT = {"finish_reason": None, "first_token_s": None, "answer_chars": 0, "own_code": False, "server_model": None}


def refused(cause, **fields):
    return record(**SILENT | {"status": 400, "refusal": cause} | fields)


def judged(records, run=None):
    run = run or manifest()
    return judge(with_floor(to_table(records), run), run)


def summary(records, run=None, journal=()):
    run = with_inferred(run or manifest(), [to_table(records)])
    return summarise(Tally.of(judged(records, run), run), run, list(journal))
