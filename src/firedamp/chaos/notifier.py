"""How faults tell the user what they do."""

from typing import Protocol


class Notifier(Protocol):
    def say(self, message: str) -> None: ...

    def alarm(self, message: str) -> None:
        """Tells of something that needs a person now."""
