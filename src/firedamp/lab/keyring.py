"""The gateway's record of each API key: whether it is revoked, and whose cache it shares.

An operator changes either through a file beside the key's own. The gateway looks those up only now and then, as a real
one does its key service.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

REVOKED_SUFFIX = ".revoked"
GROUP_SUFFIX = ".group"

_CACHED_S = 0.5


@dataclass(frozen=True)
class KeyStatus:
    revoked: bool
    salt: str


class Keyring:
    def __init__(
        self, file_by_key: Mapping[str, Path], *, expires_accepted: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._file_by_key = file_by_key
        self._expires_accepted = expires_accepted
        self._clock = clock
        self._cached: dict[str, tuple[KeyStatus, float]] = {}

    def standing(self, key: str) -> KeyStatus | None:
        """None for a key that was never issued."""
        if key not in self._file_by_key:
            return None
        now_s = self._clock()
        if key not in self._cached or self._cached[key][1] <= now_s:
            standing = _look_up(self._file_by_key[key])
            expires = standing.revoked or self._expires_accepted
            self._cached[key] = standing, now_s + _CACHED_S if expires else math.inf
        return self._cached[key][0]


def siblings(key_file: Path) -> list[Path]:
    return [key_file.with_suffix(suffix) for suffix in (REVOKED_SUFFIX, GROUP_SUFFIX)]


def _look_up(key_file: Path) -> KeyStatus:
    try:
        group = key_file.with_suffix(GROUP_SUFFIX).read_text(errors="backslashreplace").strip()
    except OSError:
        group = ""
    salt = f"group:{group}" if group else f"key:{key_file.name}"
    return KeyStatus(revoked=key_file.with_suffix(REVOKED_SUFFIX).exists(), salt=salt)
