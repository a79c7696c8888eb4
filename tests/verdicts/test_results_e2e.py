"""Exit statuses, `firedamp report`, and what the terminal shows."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.mock import DONE, SILENCE, refusal, says, stream, workload
from support.runs import Run, cli, on_terminal

import firedamp

ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@pytest.mark.parametrize(("verdict", "status"), [("pass", 0), ("fail", 1), ("inconclusive", 3)])
def test_run_and_report_agree(serve, verdict, status):
    scripts = {
        "pass": lambda r: None,
        "fail": lambda r: says(mock.requests[0].code),
        "inconclusive": lambda r: refusal(503, "The queue is full"),
    }
    mock = serve(workload(scripts[verdict]))
    ran = cli("run", "--target", mock.url, "--requests", 6, "--out", "out")
    result = Run("out")
    assert (ran.status, result.verdict, result.summary["complete"]) == (status, verdict, True)
    assert sum(result.summary["outcomes"].values()) == len(result.rows) == len(mock.requests)
    assert ran.stdout.startswith(verdict.upper())
    assert re.search(r"useful \d+ +refused \d+ +forbidden \d+", ran.stderr)
    assert not set("\x1b\r") & set(ran.text)

    files = result.files()
    (result.folder / "summary.json").unlink()
    reported = cli("report", "out")
    assert (reported.status, reported.stdout) == (status, ran.stdout)
    assert result.files() == files


@pytest.mark.parametrize(("leaks", "claimed"), [(True, "useful"), (False, "forbidden")])
def test_report_judges_from_the_facts(serve, run, leaks, claimed):
    mock = serve(workload(lambda r: says(mock.requests[0].code) if leaks else None))
    result = run(mock)
    before = result.summary
    for part in result.parts:
        rows = pq.ParquetFile(part).read()
        for name, value in ("outcome", claimed), ("findings", [] if leaks else ["foreign_canary"]):
            column = pa.array([value] * len(rows), rows[name].type)
            rows = rows.set_column(rows.column_names.index(name), name, column)
        pq.write_table(rows, part)
    assert firedamp.rejudge(result.folder).verdict == ("fail" if leaks else "pass")
    assert result.summary == before


@pytest.mark.parametrize("healthy", [True, False], ids=["healthy", "three findings"])
def test_a_terminal_shows_live_progress_and_one_screen_of_result(serve, scenario, healthy):
    def script(request):
        misdeeds = {"r0": says(mock.requests[0].code), "r2": stream(DONE), "r4": stream(SILENCE)}
        return None if healthy else misdeeds.get(request.id)

    mock = serve(script, prefill_s_per_token=1e-5)
    lengths = 400, 2000, 8000, 20_000
    phases = [{"name": f"at-{n}", "requests": 4, "concurrency": 2, "prompt_tokens": n} for n in lengths]
    flags = ["--no-floor", "--deadline", "2s", "--out", "out"]
    output = on_terminal("run", scenario(phases=phases), "--target", mock.url, *flags)
    assert output.status == (0 if healthy else 1)
    assert "\r\x1b[2K" in output.text  # the line is redrawn in place
    progress, verdict, rest = ESCAPE.sub("", output.text).partition("PASS" if healthy else "FAIL")
    assert len(re.findall(r"useful \d+ +refused \d+ +forbidden \d+", progress)) >= 2
    lines = (verdict + rest).splitlines()
    assert len(lines) < 24, "\n".join(lines)
    assert max(map(len, lines)) <= 80
    for words in "Useful throughput", "p99", "16k to 64k", "Not covered", "Data: out":
        assert words in rest
