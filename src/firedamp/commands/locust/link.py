"""Locust as a subprocess, and the lines of JSON that pass between it and the run.

They share a socket pair, so nobody else can ask for requests, and Locust learns at once when the run has died.
`scenarios/locustfile.py` is the other end.
"""

import asyncio
import contextlib
import os
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from firedamp.chaos.injector import RunAborted
from firedamp.spec.command_options import LocustOptions
from firedamp.spec.errors import InputError
from firedamp.spec.loading import shipped_folder

_EXIT_WITHIN_S = 5.0
_PASSED_ON = ("PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "PYTHONHOME")


class Message(Struct, frozen=True):
    kind: Literal["ready", "ask", "left", "quit", "statistics"]
    user: int = 0
    port: int = 0
    table: list[str] = []
    csv: str = ""


def check_address(options: LocustOptions) -> None:
    """Raises if Locust's port is taken. Locust starts only after calibration, which is late to learn that."""
    try:
        family = socket.AF_INET6 if ":" in options.web_host else socket.AF_INET
        if not options.web_host:
            raise OSError("give a host")
        socket.create_server((options.web_host, options.web_port), family=family).close()
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"--web-host {options.web_host} --web-port {options.web_port}: {error}") from None


class Link:
    def __init__(
        self, process: subprocess.Popen[bytes], log: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._log, self._reader, self._writer = process, log, reader, writer

    def send(self, kind: str, **fields: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(msgspec.json.encode({"kind": kind, **fields}) + b"\n")

    async def receive(self) -> Message:
        """Returns Locust's next message, and raises RunAborted once Locust has gone."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            return msgspec.json.decode(await self._reader.readuntil(), type=Message)
        status = await self.close()
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2][:200] if status >= 0 else ""
        how = f"signal {-status}" if status < 0 else f"status {status}"
        raise RunAborted(f"Locust ended with {how}" + (f" ({last_line})" if last_line else ""))

    async def close(self) -> int:
        """Closes the socket, on which Locust exits, and returns its exit status."""
        self._writer.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _EXIT_WITHIN_S)
        self._process.kill()
        return self._process.wait()


@contextlib.asynccontextmanager
async def started(options: LocustOptions, users: int, url: str) -> AsyncIterator[Link]:
    flags = [f"--locustfile={shipped_folder('scenarios') / 'locustfile.py'}", f"--host={url}", "--only-summary"]
    flags += [f"--users={users}", f"--spawn-rate={options.spawn_rate or users}", "--loglevel=WARNING"]
    flags += (
        ["--headless"] if options.headless else [f"--web-host={options.web_host}", f"--web-port={options.web_port}"]
    )
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryDirectory(prefix="firedamp-locust-") as home:
        log = Path(home, "log")
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        with theirs, log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "locust", *flags],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=home,
                env=_environment(home, theirs.fileno()),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the run, which has counts to hand over first
            )
        link = Link(process, log, reader, writer)
        try:
            yield link
        finally:
            await link.close()


def _environment(home: str, link: int) -> dict[str, str]:
    """Gives Locust enough to start Python. Keys are left behind, and so are the user's own settings for Locust."""
    paths = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | {
        "HOME": home,
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(paths),
        "FIREDAMP_LINK": str(link),
    }
