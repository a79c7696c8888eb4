"""The error of a run whose folder could not be written to the end."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firedamp.spec.errors import InputError

if TYPE_CHECKING:
    from firedamp.record.capacity import Capacity
    from firedamp.record.store import Location
    from firedamp.record.summary import Summary


class Unfinished(InputError):
    """`result` is the judgement of what the folder holds, where that can be read. `failed` stands in for it."""

    def __init__(
        self, message: str, folder: Location, result: Summary | Capacity | None = None, *, failed: bool = False
    ) -> None:
        super().__init__(message)
        self.folder, self.result = folder, result
        self.failed = result.verdict == "fail" if result else failed

    @property
    def exit_status(self) -> int:
        """The command's exit status, which is never that of a pass."""
        return 1 if self.failed else 2 if self.result and self.result.verdict == "pass" else 3
