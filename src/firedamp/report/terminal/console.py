"""Makes the console that results and progress are printed to."""

import os

from rich.console import Console


class _Console(Console):
    """Losing its reader, to `| head` or a closed terminal, must not end a run or change its exit status."""

    def _check_buffer(self) -> None:
        try:
            super()._check_buffer()
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(*, stderr: bool = False) -> Console:
    """One that reads no markup in what it is given."""
    return _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
