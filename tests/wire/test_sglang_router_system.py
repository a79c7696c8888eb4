import pytest
from support.labs import SMALL, alarms, lab, rows_of
from support.router import sglang_router

import firedamp

pytestmark = pytest.mark.real


def run(tmp_path, scenario, *flags, **options):
    with lab(tmp_path, *SMALL, *flags) as engine, sglang_router(engine, tmp_path) as (_, target):
        options |= {"context_tokens": 65_536, "seed": 1, "ray": "off", "yes": True, "out": tmp_path / "run"}
        summary, folder = firedamp.run(scenario, target=target, **options)
    return summary, rows_of(folder), engine.leaked()


def test_stale_pages_are_caught_through_it_although_it_hides_the_pool(tmp_path):
    summary, rows, leaked = run(tmp_path, "incident", "--defect=stale-pages")
    shown = {row["server_request_id"] for row in rows if "foreign_canary" in row["findings"]}
    assert summary.verdict == "fail"
    assert "the KV pool's limit (size unknown)" in summary.not_covered
    assert shown <= leaked
    assert len(shown) >= 0.8 * len(leaked) > 0


def test_healthy_nodes_pass_behind_it_with_a_prefill_killed(tmp_path):
    summary, _, leaked = run(tmp_path, "soak", chaos="kill-prefill", duration=15, rate=6, sharing="everyone")
    assert (summary.verdict, alarms(summary), leaked) == ("pass", [], set()), summary
    assert summary.faults[0].took_effect
