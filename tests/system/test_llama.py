"""Whole runs on llama.cpp with SmolLM2-135M."""

import json
import os
import subprocess
import sys

import pytest
from support.labs import rows_of
from support.llama import llama_server
from support.swapping import swapping_proxy

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def run(url, out, *flags):
    command = [sys.executable, "-m", "firedamp", "run", f"--target={url}", f"--out={out}", "--concurrency=2", *flags]
    command += ["--api-key-env=KEY_A", "--api-key-env=KEY_B", "--output-tokens=32"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"KEY_A": "key-a", "KEY_B": "key-b"}
    )
    return done, json.loads((out / "summary.json").read_text())


@pytest.mark.ray
def test_a_two_key_run_on_ray_passes(tmp_path):
    with llama_server() as llama:
        done, summary = run(llama.url, tmp_path, "--requests=10", "--prompt-tokens=500", "--workers=2", "--seed=1")
    assert (done.returncode, summary["verdict"]) == (0, "pass"), done.stdout + done.stderr
    rows = rows_of(tmp_path)
    workload = [row for row in rows if row["role"] == "workload"]
    assert {row["tenant"] for row in workload} == {"tenant-1", "tenant-2"}
    assert sum(row["outcome"] == "useful" for row in workload) >= 8
    assert [row["server_prompt_tokens"] for row in workload] == pytest.approx([500] * 10, rel=0.01)
    assert [row["prompt_tokens"] for row in rows] == pytest.approx([r["server_prompt_tokens"] for r in rows], rel=0.01)
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert (manifest["engine"], manifest["target"]["context_tokens"]) == ("llama.cpp", 2048)
    assert "ignore_eos" in manifest["padding"]
    assert {row["server_output_tokens"] for row in workload} == {32}


def test_swapped_answers_fail_and_both_requests_are_named(tmp_path):
    with llama_server() as llama, swapping_proxy(llama.url) as (url, swapped):
        done, summary = run(url, tmp_path, "--requests=4", "--prompt-tokens=300", "--ray=off", "--no-floor")
    assert done.returncode == 1, done.stdout + done.stderr
    first, second = swapped
    (finding,) = summary["findings"]
    assert (finding["kind"], set(finding["requests"])) == ("foreign_canary", {first, second})
    assert {(leak["request"], leak["source_request"]) for leak in finding["leaks"]} == {
        (first, second),
        (second, first),
    }
    assert f"{first} (" in done.stdout
    assert f"{second} (" in done.stdout
