"""Rows on their way to another process."""

from collections.abc import Callable

import pyarrow as pa


class RowBatch:
    """Unpickles as its table. Ray would rebuild that in Python, array by array, at ten times the cost."""

    def __init__(self, rows: pa.Table) -> None:
        self._rows = rows

    def __reduce__(self) -> tuple[Callable[[bytes], pa.Table], tuple[bytes]]:
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, self._rows.schema) as writer:
            writer.write_table(self._rows)
        return _unpacked, (buffer.getvalue().to_pybytes(),)


def _unpacked(stream: bytes) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()


def packed(argument: object) -> object:
    return RowBatch(argument) if isinstance(argument, pa.Table) else argument
