"""`capacity` and `compare` on labs whose capacity is known by arithmetic (docs/lab.md)."""

import pytest
from support.labs import journal_of, lab, rows_of
from support.runs import cli, write_yaml

import firedamp

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NODES, TOKENS_PER_S, PROMPT_TOKENS = 3, 10_000, 2000
LAB = ("--context-tokens=16384", f"--prefill-tokens-per-s={TOKENS_PER_S}", "--token-s=0.001")


@pytest.mark.parametrize(("chaos", "live_nodes"), [(None, NODES), ("prefill-down", NODES - 1)], ids=["all", "one-down"])
def test_capacity_lands_within_a_tenth_of_the_arithmetic(tmp_path, chaos, live_nodes):
    """The objective is so loose that only the growing backlog can give the limit away."""
    with lab(tmp_path, *LAB, f"--prefill-nodes={NODES}", "--decode-pool-tokens=262144") as started:
        flags = {"prompt_tokens": PROMPT_TOKENS, "output_tokens": 32, "first_token": "30s", "rate": 9, "duration": 15}
        found, folder = firedamp.capacity(
            target=started.target, chaos=chaos, yes=True, ray="off", out=tmp_path / "search", **flags
        )
    expected = live_nodes * TOKENS_PER_S / PROMPT_TOKENS
    print(cli("report", folder).stdout)
    assert (found.verdict, found.tester_limited) == ("pass", False)
    assert 0.9 * expected <= found.met_rate < found.missed_rate <= 1.1 * expected
    assert [cause.kind for cause in found.gave_way] == ["backlog"]
    for step in found.curve if chaos else ():
        assert all(row["node_fault"] for row in rows_of(folder / step.folder) if row["role"] == "workload")
        assert journal_of(folder / step.folder)[-1]["event"] == "recovered"


def test_compare_shows_what_user_costs_against_everyone(tmp_path):
    """The cache holds one set of the documents, and not a set for each of sixteen users."""
    scenario = write_yaml(
        tmp_path / "documents.yaml",
        tenants=[{"name": f"user-{number}"} for number in range(16)],
        reuse_audit=["calm"],
        shared_documents={"tokens": 3000, "count": 4},
        prompt_tokens=3400,
        output_tokens=32,
        phases=[
            {"name": "fill", "duration": "5s", "concurrency": 4, "warm_up": True},
            {"name": "load", "duration": "60s", "concurrency": 4},
        ],
    )
    with lab(tmp_path, *LAB, "--keys=16", "--pool-tokens=24576", "--decode-pool-tokens=65536") as started:
        for scope in "everyone", "user":
            firedamp.run(scenario, target=started.target, sharing=scope, ray="off", seed=1, out=tmp_path / scope)
    comparison = firedamp.compare(tmp_path / "everyone", tmp_path / "user")
    shown = cli("compare", "everyone", "user", cwd=tmp_path)
    print(shown.stdout)
    assert [(e.verdict, e.boundary.status, e.rank) for e in comparison.entries] == [
        ("pass", "none", None),
        ("pass", "held", None),
    ]
    (cost,) = comparison.contrasts
    assert cost.relation == "isolation"
    assert cost.changes["useful_per_s"].high < -0.2
    assert cost.changes["first_token_p50_s"].low > 0.2
    assert shown.status == 0
    assert "The cost of isolation: user against everyone" in shown.stdout


def test_the_curve_is_within_a_tenth_of_the_labs_formula(tmp_path):
    token_s, output_tokens, gpus = 0.02, 64, 2
    with lab(tmp_path, "--context-tokens=65536", f"--token-s={token_s}", "--decode-nodes=1") as started:
        flags = {"prompt_tokens": 300, "output_tokens": output_tokens, "duration": 16, "precision": "50%"}
        flags |= {"between_tokens": "50ms", "gpus": gpus, "gpu_price": "$3.60", "sharing": "everyone"}
        found, folder = firedamp.capacity(target=started.target, curve=True, ray="off", out=tmp_path / "out", **flags)
    print(cli("report", folder).stdout)
    assert (found.verdict, found.met_rate, found.missed_rate) == ("pass", 16, 23)
    for step in found.curve:
        speed = 1 / (token_s * max(1, step.rate / 8))
        useful_share = step.outcomes["useful"] / sum(step.outcomes.values())
        for_a_gpu = step.rate * speed * useful_share / gpus
        measured = step.point.user_tokens_per_s, step.point.gpu_tokens_per_s, step.point.cost_per_million_tokens
        print(step.load, [f"{got / due - 1:+.1%}" for got, due in zip(measured, (speed, for_a_gpu), strict=False)])
        assert measured == pytest.approx((speed, for_a_gpu, 1000 / for_a_gpu), rel=0.1)
