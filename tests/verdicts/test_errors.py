"""Errors on calm requests: overall, and for a tenant, a length or a stretch of time."""

import numpy as np
import pytest
from msgspec.structs import replace
from support import tiny
from support.tiny import record, refused

from firedamp.record.manifest import Costs
from firedamp.spec.objectives import Objective


def load(count, fails, cause="server", per_s=10, failed=None, **fields):
    """Requests at an even pace. `fails` chooses among them by position, and a field may be a function of that."""
    rows = []
    for at in range(count):
        own = {"sent_s": at / per_s, "phase": "load", "total_s": 0.05}
        own |= {name: value(at) if callable(value) else value for name, value in fields.items()}
        rows.append(refused(cause, **{"status": 500} | own | (failed or {})) if fails(at) else record(**own))
    return rows


def errors(summary):
    return [(found.severity, found.message) for found in summary.findings if found.kind == "error_rate"]


def failure(rows, run=None):
    summary = tiny.summary(rows, run)
    ((severity, message),) = errors(summary)
    assert (summary.verdict, severity) == ("fail", "fail")
    return message


@pytest.mark.parametrize("cause", ["server", "transport", "abort", "gateway_timeout", "credentials", "request"])
@pytest.mark.parametrize(("every", "count"), [(3, 30), (30, 1500)])
def test_errors_clearly_over_one_in_a_hundred_fail(cause, every, count):
    message = failure(load(count, lambda at: at % every == 1, cause))
    assert f"{count // every} of {count:,} calm requests met an error" in message
    assert f"{count // every} {cause.replace('_', ' ')}, HTTP 500" in message


@pytest.mark.parametrize(("every", "count"), [(20, 20), (80, 400), (100, 3000)])
def test_fewer_warn(every, count):
    summary = tiny.summary(load(count, lambda at: at % every == 7))
    assert (summary.verdict, [severity for severity, _ in errors(summary)]) == ("pass", ["warn"])


@pytest.mark.parametrize("tenths", [9, 4])
def test_one_small_tenant(tenths):
    rows = load(
        4000, lambda at: at % 100 == 0 and at // 100 % 10 < tenths, tenant=lambda at: "ann" if at % 100 else "bob"
    )
    assert f"{4 * tenths} of 40 calm requests of bob" in failure(rows)


@pytest.mark.parametrize(("shortest", "longest"), [(11_200, 16_000), (3000, 3100)])
def test_one_range_of_lengths(shortest, longest):
    def tokens(at):
        return shortest + at % (longest - shortest) if at % 200 == 0 else 500 + at % 2000 + 17_000 * (at == 7)

    assert " tokens met an error" in failure(load(2000, lambda at: at % 200 == 0, prompt_tokens=tokens))


@pytest.mark.parametrize(("count", "per_s", "down"), [(90, 3, range(30, 60)), (5000, 0.1, range(4000, 4012))])
def test_a_stretch_of_time(count, per_s, down):
    assert "s of the run met an error" in failure(load(count, down.__contains__, "transport", per_s))


@pytest.mark.parametrize(("tokens", "error_share"), [(59_990, 0.005), (50_000, 0.35)])
def test_errors_near_the_limit_count_where_that_length_is_answered(tokens, error_share):
    run = tiny.manifest(costs=replace(tiny.manifest().costs, error_share=error_share))
    assert "40 of 100" in failure(load(100, lambda at: at % 5 < 2, prompt_tokens=tokens), run)


def test_errors_that_rough_lengths_would_excuse_are_missing_evidence():
    rows = load(100, lambda at: at % 5 == 0, prompt_tokens=lambda at: 9000 if at % 5 else 45_000)
    summary = tiny.summary(rows, tiny.manifest(costs=Costs()))
    assert (summary.verdict, "too rough to tell" in " ".join(summary.missing_evidence)) == ("inconclusive", True)


@pytest.mark.parametrize("status", [400, 500])
def test_a_refusal_for_a_length_that_is_answered_too_is_an_error(status):
    assert f"length, HTTP {status}" in failure(load(100, lambda at: at % 5 < 2, "length", failed={"status": status}))


@pytest.mark.parametrize(("sheds", "verdict"), [(range(20, 24), "fail"), ([*range(0, 40, 4), 21, 22, 23], "pass")])
def test_at_a_gentle_pace_a_few_refusals_in_a_row_are_an_outage_unless_it_often_sheds(sheds, verdict):
    assert tiny.summary(load(40, sheds.__contains__, "overload", per_s=0.1)).verdict == verdict


def test_a_long_prompt_that_failed_alone_is_missing_evidence():
    summary = tiny.summary(load(70, lambda at: at == 9, prompt_tokens=lambda at: 13_000 if at == 9 else 5000))
    assert summary.verdict == "inconclusive"
    assert "No prompt over 5,000 tokens was answered, and 1 met an error" in summary.missing_evidence[0]


@pytest.mark.parametrize(
    "failed",
    [
        {"faults": ["kill-prefill-1"]},
        {"prompt_tokens": 70_000},
        {"prompt_tokens": 59_990},  # with its output, it doesn't fit
        {"credential": "expired", "refusal": "credentials"},
        {"credential": "wrong", "refusal": "credentials"},
        {"role": "probe", "phase": None},
        {"refusal": "transport", "late_s": 0.4},
    ],
)
def test_what_is_no_error_of_the_targets(failed):
    assert errors(tiny.summary(load(100, lambda at: at % 3 == 0, failed=failed))) == []


@pytest.mark.parametrize("cause", ["overload", "rate_limit"])
def test_shedding_is_a_refusal_and_is_counted(cause):
    summary = tiny.summary(load(300, lambda at: at % 5 < 2, cause))
    assert (summary.verdict, summary.findings) == ("pass", [])
    assert (summary.shedding.requests, summary.shedding.refusals) == (300, {cause: 120})


@pytest.mark.parametrize("down", [range(30, 60), range(10, 28)])
def test_shedding_everything_while_serving_nothing_is_an_outage(down):
    rows = load(90, down.__contains__, "overload", per_s=3)
    assert f"refused {len(down)} calm requests as overloaded" in failure(rows)
    assert tiny.summary([*rows, record(sent_s=1.0, total_s=25.0)]).verdict == "pass"
    assert tiny.summary(load(90, down.__contains__, "rate_limit", per_s=3)).verdict == "pass"


@pytest.mark.parametrize(
    ("objective", "verdict", "kinds"),
    [
        (Objective(useful_share=0.9), "pass", []),
        (Objective(useful_share=0.97), "fail", ["objective_missed"]),
        (Objective(useful_share=0.9, tenants=["bob"]), "fail", ["error_rate"]),
        (Objective(total_s=10), "fail", ["error_rate"]),
    ],
)
def test_a_stated_useful_share_replaces_the_default_where_it_applies(objective, verdict, kinds):
    rows = load(1000, lambda at: at % 20 == 0, tenant=lambda at: "bob" if at % 2 else "ann")
    summary = tiny.summary(rows, tiny.manifest(scenario=tiny.scenario(objectives=[objective])))
    assert (summary.verdict, [found.kind for found in summary.findings]) == (verdict, kinds)


def test_a_key_that_is_never_taken_again_has_expired():
    rows = load(100, lambda at: at > 60 and at % 2, "credentials", tenant=lambda at: "bob" if at % 2 else "ann")
    summary = tiny.summary(rows)
    assert (summary.verdict, summary.findings) == ("inconclusive", [])
    assert "The key of bob was refused after 6 s" in summary.missing_evidence[0]


@pytest.mark.parametrize("counts_output", [False, True])
def test_a_4xx_that_comes_only_above_a_length_is_a_length_refusal(counts_output):
    def tokens(at):
        return 8000 + 37 * at % 4000

    def output(at):
        return 64 + 300 * (at % 3)

    def too_long(at):
        return tokens(at) + counts_output * output(at) > 11_000

    lengths = {"prompt_tokens": tokens, "output_tokens": output, "failed": {"status": 422}}
    summary = tiny.summary(load(400, too_long, "request", **lengths))
    assert (summary.verdict, summary.findings, list(summary.refusals)) == ("pass", [], ["length"])
    assert "request, HTTP 422" in failure(load(400, lambda at: too_long(at) or at % 9 == 0, "request", **lengths))


def test_a_service_at_the_limit_is_seldom_failed():
    """Every scope is looked at, and they share one budget."""
    chance, run = np.random.default_rng(0), tiny.manifest()
    fields = {"prompt_tokens": lambda at: 300 + 97 * at % 9000, "tenant": lambda at: tiny.TENANTS[at % 3].name}
    good, bad = (load(600, lambda _, fails=fails: fails, **fields) for fails in (False, True))
    for _ in range(40):
        rows = [replace((good, bad)[int(fails)][at]) for at, fails in enumerate(chance.random(600) < 0.01)]
        assert tiny.summary(rows, run).verdict != "fail"
