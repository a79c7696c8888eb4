"""`firedamp report` on ten million generated rows, against one million.

Exits 1 if its peak resident memory is 1 GB or more, or if it takes over twelve times the CPU time. `compare` and
`repro` can be measured in its place, and are held to the same.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

MOST_BYTES = 10**9
MOST_TIME_A_ROW = 1.2  # of that in the smaller folder
RATE = 1000


class Cost(NamedTuple):
    peak_bytes: int
    cpu_s: float
    wall_s: float


def generate(path: Path, requests: int, mix: str, killed: bool) -> None:
    """In a process of its own, since a child's peak memory starts from its parent's."""
    import generated
    from msgspec.structs import replace

    from firedamp.drive.collector import PART_ROWS
    from firedamp.judge.outcomes import judge, with_floor
    from firedamp.record.folder import RunFolder

    folder, manifest = RunFolder(path), generated.manifest(requests / RATE)
    ended_at = manifest.started_at + timedelta(seconds=requests / RATE)
    folder.create(manifest if killed else replace(manifest, ended_at=ended_at, requests=requests))
    for number, first in enumerate(range(0, requests, PART_ROWS), 1):
        intents, results = generated.requests(first, min(PART_ROWS, requests - first), RATE, mix)
        results = judge(with_floor(results, manifest), manifest).rows
        if killed and first + PART_ROWS >= requests:
            folder.write_segment(number, judge(with_floor(intents, manifest), manifest).rows)
            folder.write_segment(number + 1, results)
        else:
            folder.write_part(number, results)


def cost_of(*arguments: object) -> Cost:
    began_at = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", "firedamp", *map(str, arguments)], stdout=log, stderr=log)
        _, status, used = os.wait4(process.pid, 0)
        log.seek(0)
        if os.waitstatus_to_exitcode(status) not in (0, 1, 3) or "Traceback" in log.read():
            log.seek(0)
            raise SystemExit(log.read())
    peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(peak_bytes, used.ru_utime + used.ru_stime, time.monotonic() - began_at)


def costs_at(requests: int, commands: list[str], mix: str, killed: bool) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as out:
        with ProcessPoolExecutor(1) as pool:
            pool.submit(generate, Path(out), requests, mix, killed).result()
        costs = {"report": cost_of("report", out)}
        summary = json.loads(Path(out, "summary.json").read_text())
        if sum(summary["outcomes"].values()) != requests or not Path(out, "report.html").exists():
            raise SystemExit("the report is not whole, so the figure would mean nothing")
        if "compare" in commands:
            costs["compare"] = cost_of("compare", out, out)
        if "repro" in commands:
            costs["repro"] = cost_of("repro", out, summary["findings"][0]["requests"][-1])
    for command, cost in costs.items():
        times = f"{cost.cpu_s:.1f} s of CPU, {cost.wall_s:.1f} s in all"
        print(f"{command}, {requests:,} rows: {cost.peak_bytes / 1e6:.0f} MB, {times}", flush=True)
    return costs


def measure(few: int, many: int, commands: list[str], mix: str, killed: bool) -> int:
    small, large = (costs_at(requests, commands, mix, killed) for requests in (few, many))
    ratios = {command: large[command].cpu_s / small[command].cpu_s for command in large}
    print(", ".join(f"{command} took {ratio:.1f} times the CPU" for command, ratio in ratios.items()))
    too_big = any(cost.peak_bytes >= MOST_BYTES for cost in large.values())
    return int(too_big or max(ratios.values()) > MOST_TIME_A_ROW * many / few)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--few", type=int, default=1_000_000)
    parser.add_argument("--many", type=int, default=10_000_000)
    parser.add_argument("--mix", choices=["healthy", "leaking", "lost"], default="healthy")
    parser.add_argument("--killed", action="store_true", help="the run never ended, and left segments")
    parser.add_argument("--also", nargs="*", choices=["compare", "repro"], default=[], help="repro needs --mix leaking")
    arguments = parser.parse_args()
    sys.exit(measure(arguments.few, arguments.many, arguments.also, arguments.mix, arguments.killed))
