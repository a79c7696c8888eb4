"""Runs Firedamp without Ray, as a command or in this process, and reads its run folder back."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import termios
import time
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

import firedamp

_TERMINAL_SETTINGS = ("FORCE_COLOR", "NO_COLOR", "COLUMNS", "LINES", "TTY_COMPATIBLE", "TTY_INTERACTIVE")
_PRINT_RESULTS = ("run", "check", "hunt", "capacity", "watch", "locust", "report", "compare")


class Run:
    """A run folder, read as any other program would read it."""

    def __init__(self, folder):
        self.folder = Path(folder)

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def manifest(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def parts(self):
        return sorted(self.folder.glob("requests/*.parquet"))

    @cached_property
    def rows(self):
        rows = [row for part in self.parts for row in pq.ParquetFile(part).read().to_pylist()]
        return sorted(rows, key=lambda row: row["number"])

    @property
    def workload(self):
        return [row for row in self.rows if row["role"] == "workload"]

    @property
    def verdict(self):
        return self.summary["verdict"]

    @property
    def outcomes(self):
        """The outcomes that the workload's requests had."""
        return {row["outcome"] for row in self.workload}

    @property
    def findings(self):
        return {(finding["kind"], finding["severity"]) for finding in self.summary["findings"]}

    @property
    def not_covered(self):
        return "; ".join(self.summary["not_covered"])

    @property
    def missing(self):
        return " ".join(self.summary["missing_evidence"])

    def row(self, request_id):
        return next(row for row in self.rows if row["request_id"] == request_id)

    def finding(self, kind):
        return next(finding for finding in self.summary["findings"] if finding["kind"] == kind)

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def everything(self):
        """All that the folder holds, as text. The rows are added because Parquet is compressed."""
        return "\n".join([*(data.decode(errors="replace") for data in self.files().values()), repr(self.rows)])


def run_api(target, out, scenario=None, **flags):
    return Run(firedamp.run(scenario, target=target, out=out, ray="off", **flags).folder)


def write_yaml(path, **fields):
    """Writes the fields as JSON, which is YAML too."""
    path.write_text(json.dumps(fields, indent=2))
    return path


def unwrapped(text):
    """Joins the rows of each line of a result, so that a phrase is found wherever the line was wrapped."""
    return re.sub(r"\n {4}(?=\S)", " ", text)


class Output(NamedTuple):
    status: int
    stdout: str  # with a result's lines unwrapped
    stderr: str = ""
    printed: str = ""  # standard output, as it was printed

    @property
    def text(self):
        return self.stdout + self.stderr


@contextlib.contextmanager
def started(*arguments, columns=None, **options):
    """Starts the command as a process, which is killed on the way out if it still runs."""
    words = [*map(str, arguments), *(["--ray", "off"] if arguments[0] == "run" else [])]
    env = {name: value for name, value in os.environ.items() if name not in _TERMINAL_SETTINGS} | {"TERM": "xterm"}
    env |= {"COLUMNS": str(columns)} if columns else {}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "firedamp", *words], env=env, text=True, **streams | options) as child:
        try:
            yield child
        finally:
            child.kill()


def finished(child):
    stdout, stderr = child.communicate(timeout=120)
    is_result = stdout and set(_PRINT_RESULTS) & set(child.args[3:4])
    return Output(child.returncode, unwrapped(stdout) if is_result else stdout, stderr, stdout)


def cli(*arguments, **options):
    with started(*arguments, **options) as child:
        return finished(child)


def on_terminal(*arguments, typed=""):
    """Runs the command on an 80x24 terminal, where `typed` waits to be read."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    os.write(ours, typed.encode())
    shown = b""
    with os.fdopen(ours, "rb", 0) as screen, started(*arguments, stdin=theirs, stdout=theirs, stderr=theirs) as child:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux's way to say that the other end has closed
            while select.select([screen], [], [], 120)[0] and (data := screen.read(65536)):
                shown += data
        return Output(child.wait(10), shown.decode().replace("\r\n", "\n"))


def wait_until(condition, within_s=60):
    give_up_at = time.monotonic() + within_s
    while not condition():
        assert time.monotonic() < give_up_at, "it never happened"
        time.sleep(0.02)
