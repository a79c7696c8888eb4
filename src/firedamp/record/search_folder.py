"""A search folder: `capacity.json`, beside an ordinary run folder for each step."""

from msgspec import Struct

from firedamp.record.capacity import FORMAT, Capacity, SearchHistory
from firedamp.record.folder import RunFolder, read_json, write_json
from firedamp.record.store import Location, listed, make_private
from firedamp.record.unfinished import Unfinished
from firedamp.spec.errors import InputError, os_error_as_input


class _Stored(Struct):
    course: SearchHistory


class SearchFolder:
    def __init__(self, path: Location) -> None:
        self.path = path
        self.result = path / "capacity.json"

    def step(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def check_free(self) -> None:
        if self.exists() or listed(self.path, "step-[0-9][0-9]"):
            raise InputError(f"--out {self.path} already holds a search; choose another folder")
        RunFolder(self.path).check_free()

    def exists(self) -> bool:
        with os_error_as_input(f"{self.path} can't be read"):
            return self.result.exists()

    def create(self) -> None:
        with os_error_as_input(f"--out {self.path}"):
            make_private(self.path)

    def write(self, result: Capacity | SearchHistory) -> None:
        """Writes `capacity.json`. The history alone stands in until there is something to judge."""
        try:
            write_json(self.result, result if isinstance(result, Capacity) else {"format": FORMAT, "course": result})
        except OSError as error:
            judged = result if isinstance(result, Capacity) else None
            raise Unfinished(f"cannot write {self.result}: {error.strerror}", self.path, judged) from None

    def read_history(self) -> SearchHistory:
        with os_error_as_input(self.result):
            history = read_json(self.result, FORMAT, _Stored).course
        if not history.steps or history.steps != [step_name(at) for at in range(len(history.steps))]:
            raise InputError(f"{self.result} is damaged: its steps are not step-01 and onwards")
        return history


def step_name(at: int) -> str:
    return f"step-{at + 1:02}"
