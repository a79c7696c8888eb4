"""How soon a run gets going, and whether one driver holds 5,000 streams. Exits 1 if a bound is missed."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
from hunt import FIREDAMP, HEALTHY, lab
from idle_server import idle_server

FIRST_REQUEST_S, TENANTS, TENANTS_S, STREAMS = 3.0, 1000, 15.0, 5000


def rows_of(url: str, scenario: dict[str, object], *flags: str) -> list[dict]:
    """Makes a run, and gives each row `after_s`: how long after the command's start it was sent."""
    with tempfile.TemporaryDirectory() as folder:
        path, out, began = Path(folder, "scenario.yaml"), Path(folder, "run"), time.time()
        path.write_text(json.dumps(scenario))
        command = [*FIREDAMP, "run", path, f"--target={url}", f"--out={out}", *flags]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(f"the run exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        rows = pq.read_table(out / "requests").to_pylist()
    return [row | {"after_s": row["sent_at"].timestamp() - began} for row in rows if row["sent_at"]]


def starts_soon(tenants: int) -> tuple[float, float]:
    """Returns when the first request of all was sent to the lab, and the first of the workload."""
    named = [{"name": f"tenant-{at}"} for at in range(tenants)]
    with lab(HEALTHY, 1) as (url, _):
        rows = rows_of(url, {"tenants": named, "phases": [{"name": "load", "requests": 4, "rate": 4}]}, "--ray=off")
    return min(row["after_s"] for row in rows), min(row["after_s"] for row in rows if row["role"] == "workload")


def streams_held() -> tuple[int, int]:
    """Returns the most streams that were open at once, and how many of two waves of them were useful."""
    phases = [{"name": "load", "requests": 2 * STREAMS, "concurrency": STREAMS}]
    with idle_server(gaps_s=[0.4]) as url:
        scenario = {"output_tokens": 32, "answers": "echo", "phases": phases}
        rows = [row for row in rows_of(url, scenario, "--workers=1", "--no-floor") if row["role"] == "workload"]
    return 1 + max(row["neighbours"] for row in rows), sum(row["outcome"] == "useful" for row in rows)


if __name__ == "__main__":
    (first_s, few_s), (_, many_s), (most_open, useful) = starts_soon(4), starts_soon(TENANTS), streams_held()
    print(f"first request after {first_s:.1f} s (at most {FIRST_REQUEST_S:g})")
    print(f"workload after {few_s:.1f} s with 4 tenants, and {many_s:.1f} s with {TENANTS:,} (under {TENANTS_S:g})")
    print(f"{most_open:,} streams open on one driver, and {useful:,} of {2 * STREAMS:,} useful")
    sys.exit(int(first_s > FIRST_REQUEST_S or many_s >= TENANTS_S or most_open < STREAMS or useful < 2 * STREAMS))
