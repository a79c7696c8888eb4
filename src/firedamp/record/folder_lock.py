"""One run at a time writes in a folder.

On a disk that is a lock, which the kernel drops however the run dies. In a store, a run writes a claim and then lists
the claims, so of two that race at least one sees the other and withdraws. It also rewrites a pulse. Claims beside a
pulse that stands still are a dead run's, which compares no clocks; a run that finds its claim gone stops.
"""

import contextlib
import fcntl
import secrets
import threading
import time
from pathlib import Path

from firedamp.record import copies, journal, store
from firedamp.record.s3 import Address
from firedamp.spec.errors import InputError

DEAD_AFTER_S = 15.0  # longer than one attempt that a store leaves unanswered
_PULSE_EVERY_S = 1.0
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
    """A run's hold on a folder in a store. A thread keeps its pulse and its journal there, so the run never waits."""

    def __init__(self, folder: Address, owner: str, copy: Path) -> None:
        self._folder, self._copy = folder, copy
        self._claims = folder / _FOLDER
        self._own, self._pulse = self._claims / f"claim-{owner}", self._claims / "pulse"
        self._sent = b""
        self._sending = threading.Lock()
        self._leaving = threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self.failure: Exception | None = None

    def _others(self) -> list[Address]:
        return [claim for claim in self._claims.glob("claim-*") if claim != self._own]

    def _beat(self) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._pulse.read_bytes()
        return None

    def clear_the_dead(self) -> None:
        if others := self._others():
            first, dead_at = self._beat(), time.monotonic() + DEAD_AFTER_S
            while time.monotonic() < dead_at:
                time.sleep(_PULSE_EVERY_S / 2)
                if self._beat() != first:
                    raise StillRunning(self._folder)
            store.remove(others)

    def claim(self) -> None:
        self._own.write_bytes(b"\n")
        if self._others():
            self._own.unlink()
            raise StillRunning(self._folder)

    def keep(self) -> None:
        """From here on, the store's journal follows the copy."""
        self._sent = self._copy.read_bytes()
        self._keeper.start()

    def _keep(self) -> None:
        try:
            while not self._leaving.wait(_PULSE_EVERY_S):
                self._check_in()
        except Exception as error:
            self.failure = error

    def check_claim(self) -> None:
        if not self._own.exists():
            raise LockLost(f"{self._folder} was deleted, or another run has taken it over")

    def _check_in(self) -> None:
        self.check_claim()
        self._pulse.write_bytes(secrets.token_hex(8).encode())
        self.send_journal()

    def send_journal(self) -> None:
        with self._sending:
            if (lines := self._copy.read_bytes()) != self._sent:
                (self._folder / journal.FILE_NAME).write_bytes(lines)
                self._sent = lines

    def release(self) -> None:
        """A claim that stays behind costs only a wait."""
        self._leaving.set()
        if self._keeper.is_alive():
            self._keeper.join()
        with contextlib.suppress(OSError):
            if self._own.exists():
                if self._keeper.ident:
                    self.send_journal()
                    copies.drop_if_healed(self._copy)
                self._claims.remove_tree()
