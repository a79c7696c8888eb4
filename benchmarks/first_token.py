"""The error in recorded first-token times, against the server's own: headers read to first token written.

One driver on Ray sends ten 1M-token prompts a second, and forty short ones between them, to a loopback server that
waits 50 ms and then streams. Exits 1 if the error is 5 ms or more at p99, for either length.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from idle_server import idle_server, served

MOST_ERROR_MS = 5.0
TENANTS = [
    {"name": "short", "weight": 4, "prompt_tokens": 1 << 10},
    {"name": "long", "weight": 1, "prompt_tokens": 1 << 20},
]


def errors_ms(seconds: int, ray: str) -> dict[str, list[float]]:
    """By tenant."""
    with idle_server(prefill_s=0.05, gap_s=0.02) as url, tempfile.TemporaryDirectory() as folder:
        scenario, out = Path(folder, "scenario.yaml"), Path(folder, "run")
        phases = [{"name": "load", "duration": f"{seconds}s", "rate": 50}]
        scenario.write_text(json.dumps({"tenants": TENANTS, "output_tokens": 32, "stream_share": 1, "phases": phases}))
        flags = f"--target={url}", f"--ray={ray}", f"--out={out}", "--workers=1", "--no-floor"
        done = subprocess.run(
            [sys.executable, "-m", "firedamp", "run", scenario, *flags], capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"the run exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        own_s = {each.request_id.rpartition("-")[2]: each.first_token_s for each in served(url)}
        errors: dict[str, list[float]] = {}
        for row in pq.read_table(out / "requests", filters=[("role", "==", "workload")]).to_pylist():
            errors.setdefault(row["tenant"], []).append(1000 * abs(row["first_token_s"] - own_s[row["request_id"]]))
        return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--ray", choices=("local", "off"), default="local")
    missed = False
    for tenant, errors in sorted(errors_ms(**vars(parser.parse_args())).items()):
        p50, p90, p99, worst = np.percentile(errors, [50, 90, 99, 100])
        print(f"{len(errors):,} {tenant} prompts: p50 {p50:.2f}, p90 {p90:.2f}, p99 {p99:.2f}, worst {worst:.2f} ms")
        missed |= bool(p99 >= MOST_ERROR_MS)
    sys.exit(int(missed))
