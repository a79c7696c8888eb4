"""The live /metrics, and the target's own metrics in the run folder."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.mock import Reply, refusal, says, workload
from support.runs import wait_until
from support.scraping import Recording, Scraping

import firedamp
from firedamp.record import samples

AS_PROMETHEUS = {"User-Agent": "Prometheus", "X-Prometheus-Scrape-Timeout-Seconds": "10"}


def mixed(request):
    mixed.codes.append(request.code)
    return {"r2": refusal(503, "queue is full"), "r4": says(mixed.codes[0]), "r6": says("Hm.")}.get(request.id)


def test_series_start_at_zero_and_end_at_the_run_folders_counts(serve, run):
    mixed.codes, metrics = [], Recording()
    first = metrics.scrape()
    result = run(serve(workload(mixed)), requests=6, concurrency=1, watcher=metrics)
    assert {s.value for s in first.samples if s.name.endswith(("_total", "_bucket"))} == {0}
    assert (
        first("requests_total", role="workload", outcome="forbidden")
        == first("findings_total", kind="foreign_canary")
        == 0
    )
    for last in metrics.before_the_end, metrics.scrape():
        counted = {(s.labels["role"], s.labels["outcome"]): s.value for s in last.series("requests_total") if s.value}
        assert counted == Counter((row["role"], row["outcome"]) for row in result.rows)
        assert (
            last("findings_total", kind="foreign_canary", severity="fail")
            == last("refusals_total", cause="overload")
            == 1
        )
        assert (last("useful_requests_total"), last("useful_tokens_total", kind="prompt")) == (3, 1200)
        assert (last("answers_total", own_code="missed"), last("tenant_requests_total")) == (2, 6)
        times_s = [row["connect_s"] + row["first_token_s"] for row in result.workload if row["outcome"] == "useful"]
        assert last("first_token_seconds_bucket", band="up to 1k", le="+Inf") == 3
        assert last("first_token_seconds_sum") == pytest.approx(sum(times_s), abs=1e-4)
    assert last("runs_total", verdict="fail") == 1
    assert last("last_useful_timestamp_seconds") > first("heartbeat_timestamp_seconds")


def test_too_fast_alone_counts_only_once_recalibration_has_confirmed_it(serve, run):
    metrics, mock = Recording(), serve(workload(lambda _: says("Hm.")), prefill_s_per_token=1e-4)
    result = run(mock, requests=3, concurrency=1, prompt_tokens=3000, no_floor=False, watcher=metrics)
    quick = result.finding("too_fast")["count"]  # a busy machine may hold one or two up
    waiting, confirmed = metrics.before_the_end, metrics.scrape()
    assert (waiting("too_fast_unconfirmed"), waiting("requests_total", outcome="forbidden")) == (quick, 0)
    assert (confirmed("too_fast_unconfirmed"), confirmed("requests_total", outcome="forbidden")) == (0, quick)
    assert confirmed("floor_margin_ratio_bucket", le="1.0") >= quick >= 1


def test_tenant_labels_are_bounded(serve, run, scenario):
    metrics = Recording()
    run(serve(), scenario(requests=30, tenants=[{"name": f"t{n}"} for n in range(30)]), watcher=metrics)
    assert len(metrics.scrape().series("tenant_requests_total", outcome="useful")) == 21
    assert metrics.scrape()("tenant_requests_total") == 30


def test_it_serves_on_loopback_and_waits_for_a_last_scrape(serve, run):
    watcher = Scraping()

    def script(request):
        watcher.scrape(AS_PROMETHEUS)  # which is awaited for a minute after its first scrape

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, serve(workload(script)), requests=1, metrics=0, watcher=watcher)
        wait_until(lambda: running.done() or "last scrape" in "".join(watcher.said))
        assert watcher.scrape(AS_PROMETHEUS)("runs_total", verdict="pass") == 1
    assert (watcher.url.startswith("http://127.0.0.1:"), watcher.first("requests_total")) == (True, 0)


def test_a_port_that_is_taken_or_no_port_is_an_error_before_any_prompt(serve, run):
    mock = serve()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(firedamp.InputError, match="cannot listen"):
        run(mock, metrics=taken.getsockname()[1])
    with pytest.raises(firedamp.InputError, match="is not a port"):
        run(mock, metrics="localhost")
    assert mock.paths == []


@pytest.mark.parametrize(("live", "idle_kv"), [(False, {"the target": [0.25, 0.25]}), (True, {})])
def test_idle_kv_is_read_unless_real_users_are_on_the_target(serve, run, scenario, live, idle_kv):
    mock = serve(pages={"/metrics": Reply([b"sglang:token_usage 0.25"])})
    assert run(mock, scenario(drift={}), live=live).manifest["idle_kv"] == idle_kv


def test_the_targets_metrics_are_stored_without_its_secrets(serve, run, keys):
    lines = "# HELP x", 'vllm:kv_cache_usage_perc{engine="0"} 0.25', "broken{ 1", 'x_bucket{le="1"} 2'
    page = "\n".join([*lines, f'calls{{key="{keys["KEY_A"]}"}} 7'])
    mock = serve(workload(lambda request: says(request.answer, 0.3)), pages={"/metrics": Reply([page.encode()])})
    result = run(mock, api_key_env="KEY_A", label=["build = 7", f"oops={keys['KEY_A']}"])
    assert samples.read(result.folder, samples.KV_USE).select(["node", "value"]).to_pylist()[0] == {
        "node": "target",
        "value": 0.25,
    }
    assert samples.read(result.folder, "calls")["labels"].to_pylist()[0] == [("key", "[key]")]
    assert len(samples.read(result.folder, "x_bucket")) == 0
    assert result.manifest["labels"] == {"build": "7", "oops": "[key]"}
