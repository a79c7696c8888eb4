"""The errors that are shown as one line, with no traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Bad usage or input. The message names the cause, holds no secret, and is all that is shown."""


class Unreachable(InputError):
    """The target is down, or its URL is wrong. Only time can tell which."""


class StartError(RuntimeError):
    """A part of the tester did not start, through no fault of the input. The message is all that is shown."""


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """The nearest valid name, or all of them where none is near."""
    names = list(valid)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(names)}"


@contextmanager
def os_error_as_input(subject: object) -> Iterator[None]:
    """Turns an OSError into an InputError of the form "SUBJECT: why"."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror}") from None
