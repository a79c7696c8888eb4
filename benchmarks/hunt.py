"""Hunts on the lab's races, or on the healthy lab, and prints a line of JSON for each hunt.

    python benchmarks/hunt.py forked-page retry-meets-abort --seeds 10 --until-found
    python benchmarks/hunt.py forked-page --seeds 1 --scripts 10
    python benchmarks/hunt.py healthy --seeds 30 --duration 2m
    python benchmarks/hunt.py forked-page --seeds 1 --soak

A hunt ends at its first finding. Its script then runs, on a Python with no packages, against a new lab with the same
race, and against a healthy one. `--soak` runs `soak --chaos game-day` in place of the hunt.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TextIO

HEALTHY = "healthy"
FIREDAMP = sys.executable, "-m", "firedamp"


@contextlib.contextmanager
def lab(race: str, seed: int) -> Iterator[tuple[str, str]]:
    """Yields its URL and its target file."""
    flags = [
        "--port=0",
        f"--parent={os.getpid()}",
        f"--seed={seed}",
        *([] if race == HEALTHY else [f"--defect={race}"]),
    ]
    with subprocess.Popen([*FIREDAMP, "lab", *flags], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield process.stdout.readline().strip(), process.stdout.readline().strip()
        finally:
            process.terminate()


def script_statuses(script: Path, race: str, seed: int, times: int) -> list[int]:
    with lab(race, seed) as (url, _), script.with_suffix(f".{race}.log").open("w") as log:
        command = [sys.executable, "-I", "-S", str(script), url]
        return [subprocess.run(command, stdout=log, stderr=log, check=False).returncode for _ in range(times)]


def run(command: list[str], log: TextIO, until_found: bool) -> int | None:
    """Returns how long after the command's start a fault was first proved by a row, or confirmed by replays."""
    began, found_s = time.monotonic(), None
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", file=log, flush=True)
            # An answer that is only too fast may be cleared by the next calibration.
            if line.startswith(("Confirmed: ", "fail ")) and not line.startswith("fail too_fast") and found_s is None:
                found_s = round(time.monotonic() - began)
                if until_found:
                    process.send_signal(signal.SIGINT)
    return found_s


def measure(race: str, seed: int, options: argparse.Namespace) -> None:
    folder = options.out / f"{race}-{seed}"
    command = ["hunt", "--max-findings=1", f"--per-finding={options.per_finding}"]
    command = ["run", "soak", "--chaos=game-day", "--yes"] if options.soak else command
    command += [f"--duration={options.duration}", f"--seed={seed}", "--ray=off", f"--out={folder}"]
    with lab(race, seed) as (_, target), folder.with_suffix(".log").open("w") as log:
        found_s = run([*FIREDAMP, *command, f"--target={target}"], log, options.until_found)
    summary = json.loads((folder / "summary.json").read_text())
    line = {"race": race, "seed": seed, "verdict": summary["verdict"], "found_s": found_s}
    line["findings"] = [f"{each['severity']} {each['kind']}" for each in summary["findings"]]
    line["missing"] = summary["missing_evidence"]
    if hunt := summary["hunt"]:
        line |= {name: hunt[name] for name in ("episodes", "requests", "dismissed")}
    for found in [each for each in hunt["findings"] if each["rates"]["played"]["hits"]][:1] if hunt else ():
        line |= {name: found[name] for name in ("symptom", "after_requests", "after_s", "is_minimal")}
        line |= {"events": len(found["episode"]["events"]), **found["rates"]["played"], "needs": list(found["needs"])}
        if options.scripts and (script := folder / found["files"][1]).suffix == ".py":
            line["defective"] = script_statuses(script, race, seed, options.scripts)
            line["fixed"] = script_statuses(script, HEALTHY, seed, 1)
    print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("races", nargs="+", metavar="RACE", help=f"a defect of the lab, or {HEALTHY}")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--duration", default="5m")
    parser.add_argument("--per-finding", default="5m")
    parser.add_argument("--scripts", type=int, default=0, help="how often to run each script on the defective lab")
    parser.add_argument("--until-found", action="store_true", help="stop each hunt at its first failure")
    parser.add_argument("--soak", action="store_true")
    parser.add_argument("--at-once", type=int, default=2)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    options.out = options.out or Path(tempfile.mkdtemp(prefix="firedamp-hunts-"))
    options.out.mkdir(parents=True, exist_ok=True)
    cases = itertools.product(range(options.first_seed, options.first_seed + options.seeds), options.races)
    with ThreadPoolExecutor(options.at_once) as pool:
        list(pool.map(lambda case: measure(case[1], case[0], options), cases))


if __name__ == "__main__":
    main()
