"""A run on embedded Ray, whose processes a test ends, and the promises that its folder must keep."""

import contextlib
import json
import subprocess
import sys
from collections import Counter

import psutil
from support.runs import wait_until

from firedamp.record.folder import RunFolder


class Victim:
    def __init__(self, child, folder, log):
        self.child, self.folder, self._log = child, folder, log

    @property
    def shown(self):
        return self._log.read_text()

    def actors(self, kind):
        """`Driver` or `Collector`, oldest first."""
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.child.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    found += [process] if "".join(process.cmdline()).startswith(f"ray::{kind}") else []
        return sorted(found, key=lambda process: process.pid)

    def await_replacements(self, count):
        wait_until(lambda: self.shown.count("and replaced it") >= count or self.child.poll() is not None, 90)

    def finish(self):
        status = self.child.wait(120)
        print(self.shown)
        return status

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())


@contextlib.contextmanager
def victim(folder, *arguments):
    log = folder.with_suffix(".log")
    command = [sys.executable, "-m", "firedamp", "run", *map(str, arguments)]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as child,
    ):
        try:
            yield Victim(child, folder, log)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(child.pid).children(recursive=True), child]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def stored(folder):
    """By request, having checked that none is there twice."""
    rows = [row for part in RunFolder(folder).rows() for row in part.to_pylist()]
    assert [number for number, count in Counter(row["number"] for row in rows).items() if count > 1] == []
    return {row["request_id"]: row for row in rows}


def check_against(mock, rows):
    """No request was sent twice, and the rows tell the truth about which were sent."""
    seen = Counter(request.id for request in mock.requests)
    assert [request for request, count in seen.items() if count > 1] == []
    assert [request for request in seen if request not in rows or rows[request]["outcome"] == "unsent"] == []
    assert [request for request, row in rows.items() if row["outcome"] == "useful" and request not in seen] == []
