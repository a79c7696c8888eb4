"""One run at a time writes in a folder.

On a disk that is a lock, which the kernel drops however the run dies. In a store, a run writes a claim and then lists
the claims, so of two that race at least one sees the other and withdraws. It also rewrites a heartbeat. Claims beside a
heartbeat that stands still are a dead run's, which compares no clocks; a run that finds its claim gone stops.
"""

import contextlib
import fcntl
import secrets
import threading
import time
from pathlib import Path

from firedamp.record import journal, local_journal, store
from firedamp.record.s3 import Address
from firedamp.spec.errors import InputError

DEAD_AFTER_S = 15.0  # longer than one attempt that a store leaves unanswered
_HEARTBEAT_EVERY_S = 1.0
_FOLDER = "running"


class StillRunning(InputError):
    def __init__(self, folder: object) -> None:
        super().__init__(f"{folder} is still running, or being healed; Ctrl-C makes a run heal and stop")


class LockLost(InputError):
    pass


def lock(descriptor: int, wait_s: float, folder: object) -> None:
    give_up_at = time.monotonic() + wait_s
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= give_up_at:
                raise StillRunning(folder) from None
        time.sleep(0.1)


class FolderLock:
    """A run's lock on a folder in a store. A thread writes its heartbeat and journal there, so the run never waits."""

    def __init__(self, folder: Address, owner: str, copy: Path) -> None:
        self._folder, self._copy = folder, copy
        self._claims = folder / _FOLDER
        self._own, self._heartbeat = self._claims / f"claim-{owner}", self._claims / "pulse"
        self._sent = b""
        self._sending = threading.Lock()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew_until_released, daemon=True)
        self.failure: Exception | None = None

    def _others(self) -> list[Address]:
        return [claim for claim in self._claims.glob("claim-*") if claim != self._own]

    def _read_heartbeat(self) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._heartbeat.read_bytes()
        return None

    def remove_stale_claims(self) -> None:
        if others := self._others():
            first, dead_at = self._read_heartbeat(), time.monotonic() + DEAD_AFTER_S
            while time.monotonic() < dead_at:
                time.sleep(_HEARTBEAT_EVERY_S / 2)
                if self._read_heartbeat() != first:
                    raise StillRunning(self._folder)
            store.remove(others)

    def claim(self) -> None:
        self._own.write_bytes(b"\n")
        if self._others():
            self._own.unlink()
            raise StillRunning(self._folder)

    def start_heartbeat(self) -> None:
        """Starts the thread that renews the heartbeat, and sends the journal as it changes."""
        self._sent = self._copy.read_bytes()
        self._thread.start()

    def _renew_until_released(self) -> None:
        try:
            while not self._released.wait(_HEARTBEAT_EVERY_S):
                self.check_claim()
                self._heartbeat.write_bytes(secrets.token_hex(8).encode())
                self.send_journal()
        except Exception as error:
            self.failure = error

    def check_claim(self) -> None:
        if not self._own.exists():
            raise LockLost(f"{self._folder} was deleted, or another run has taken it over")

    def send_journal(self) -> None:
        with self._sending:
            if (lines := self._copy.read_bytes()) != self._sent:
                (self._folder / journal.FILE_NAME).write_bytes(lines)
                self._sent = lines

    def release(self) -> None:
        """Gives the folder up. A claim that stays behind costs only a wait."""
        self._released.set()
        if self._thread.is_alive():
            self._thread.join()
        with contextlib.suppress(OSError):
            if self._own.exists():
                if self._thread.ident:
                    self.send_journal()
                    local_journal.drop_if_healed(self._copy)
                self._claims.remove_tree()
