"""Where one key comes from: a variable, a file or a command. The last two can be asked again."""

import contextlib
import math
import os
import re
import signal
import subprocess
import time

from firedamp.spec.errors import InputError
from firedamp.spec.loading import read_ascii

COMMAND_TIMEOUT_S = 30


class KeySource:
    """Fetches one key. It holds plain values only, since it travels to each worker."""

    refresh_every_s = math.inf

    def __init__(self, where: str, name: str) -> None:
        self._where = where
        self.name = name  # for messages
        self.key = self.fetch()
        self.asked_at = time.time()

    def fetch(self) -> str:
        """The key as it is now. It may block, and raises InputError."""
        key = self._read().strip()
        if not key:
            raise InputError(f"the key in {self.name} is empty")
        if not re.fullmatch(r"[ -~]+", key):
            raise InputError(f"the key in {self.name} must be one line of ASCII text")
        return key

    def _read(self) -> str:
        raise NotImplementedError


class FromVariable(KeySource):
    def __init__(self, variable: str) -> None:
        super().__init__(variable, f"${variable}")

    def _read(self) -> str:
        if self._where in os.environ:
            return os.environ[self._where]
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", self._where):
            # Not quoted, since it may be the key itself.
            raise InputError("api-key-env takes the name of an environment variable that is set, not the key itself")
        raise InputError(f"the environment variable {self._where}, which should hold a key, is not set")


class FromFile(KeySource):
    def __init__(self, path: str, refresh_every_s: float | None) -> None:
        super().__init__(path, path)
        self.refresh_every_s = refresh_every_s or 60.0

    def _read(self) -> str:
        return read_ascii(self._where, "key")


class FromCommand(KeySource):
    """Runs a command for its key. Messages quote neither it nor its output, since either may hold a secret."""

    def __init__(self, command: str, owner: str, refresh_every_s: float | None) -> None:
        self._owner = owner
        super().__init__(command, f"the output of {owner}")
        self.refresh_every_s = refresh_every_s or 300.0

    def _read(self) -> str:
        with subprocess.Popen(
            self._where,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as shell:
            try:
                output, _ = shell.communicate(timeout=COMMAND_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                raise InputError(f"{self._owner} gave no key in {COMMAND_TIMEOUT_S} s") from None
            finally:
                if shell.returncode is None:  # its children too, which killing the shell alone would leave
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(shell.pid, signal.SIGKILL)
        if shell.returncode:
            raise InputError(f"{self._owner} exited with status {shell.returncode}; run it by hand to see why")
        return output.decode(errors="replace")
