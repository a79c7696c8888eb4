"""The error in recorded first tokens and gaps, against a server that notes when it wrote each chunk.

One driver on Ray sends ten 1M-token prompts a second, and forty short ones between them, to a loopback server that
waits 50 ms and then streams with scripted gaps. Exits 1 if an error is over 3 ms at p99, for either length, or if over
one stream in a hundred lacks a gap.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from idle_server import idle_server, served

MOST_ERROR_MS, MOST_INCOMPLETE = 3.0, 0.01
GAPS_S = 0.01, 0.04, 0.02, 0.03
TENANTS = [
    {"name": "short", "weight": 4, "prompt_tokens": 1 << 10},
    {"name": "long", "weight": 1, "prompt_tokens": 1 << 20},
]


def errors_s(seconds: int, ray: str) -> tuple[dict[str, list[float]], float]:
    """Returns the errors by figure and tenant, and the share of streams in which a gap was left out as unknown."""
    with idle_server(prefill_s=0.05, gaps_s=GAPS_S) as url, tempfile.TemporaryDirectory() as folder:
        scenario, out = Path(folder, "scenario.yaml"), Path(folder, "run")
        phases = [{"name": "load", "duration": f"{seconds}s", "rate": 50}]
        scenario.write_text(json.dumps({"tenants": TENANTS, "output_tokens": 32, "stream_share": 1, "phases": phases}))
        flags = f"--target={url}", f"--ray={ray}", f"--out={out}", "--workers=1", "--no-floor"
        done = subprocess.run(
            [sys.executable, "-m", "firedamp", "run", scenario, *flags], capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"the run exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        truth = {each.request_id.rpartition("-")[2]: each for each in served(url)}
        rows = pq.read_table(out / "requests", filters=[("role", "==", "workload")]).to_pylist()
    errors, incomplete = defaultdict(list), 0
    for row in rows:
        true, tenant = truth[row["request_id"]], row["tenant"]
        true_gaps_s = np.sort(np.diff(true.written_at))
        # A histogram has no order, so its gaps are paired with the server's by rank.
        gaps_s = np.sort(np.repeat(2 ** ((np.array(row["gap_steps"]) - 0.5) / 64), row["gap_counts"]))
        errors[f"first token, {tenant}"].append(row["first_token_s"] - true.first_token_s)
        errors[f"longest gap, {tenant}"].append(row["longest_gap_s"] - true_gaps_s[-1])
        if len(gaps_s) == len(true_gaps_s):
            errors[f"gap, {tenant}"] += list(gaps_s - true_gaps_s)
        incomplete += len(gaps_s) != len(true_gaps_s)
    return errors, incomplete / len(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--ray", choices=("local", "off"), default="local")
    by_figure, incomplete_share = errors_s(**vars(parser.parse_args()))
    missed = incomplete_share > MOST_INCOMPLETE
    for figure, errors in sorted(by_figure.items()):
        p50, p90, p99, worst = np.percentile(1000 * np.abs(errors), [50, 90, 99, 100])
        print(f"{figure} ({len(errors):,}): p50 {p50:.2f}, p90 {p90:.2f}, p99 {p99:.2f}, worst {worst:.2f} ms")
        missed |= bool(p99 > MOST_ERROR_MS)
    print(f"{incomplete_share:.2%} of streams lack a gap")
    sys.exit(int(missed))
