"""A file of fixed size that is rewritten in place, so that it can be written on a full disk.

It has two slots with the same contents, each behind its length and checksum. They are written one after the other, a
damaged one first, so a write that is cut short always leaves one whole.
"""

import os
import struct
import zlib
from errno import EFBIG
from pathlib import Path

from firedamp.record.store import write_whole

SLOT_BYTES = 128 << 10
_HEADER = struct.Struct("<II")  # length, CRC-32


def _slot(contents: bytes) -> bytes:
    packed = zlib.compress(contents)
    if _HEADER.size + len(packed) > SLOT_BYTES:
        raise OSError(EFBIG, os.strerror(EFBIG))
    return _HEADER.pack(len(packed), zlib.crc32(packed)) + packed


def _contents(data: bytes, offset: int) -> bytes | None:
    if len(data) < offset + _HEADER.size:
        return None
    length, checksum = _HEADER.unpack_from(data, offset)
    packed = data[offset + _HEADER.size :][:length]
    return zlib.decompress(packed) if packed and zlib.crc32(packed) == checksum else None


def whole_slots(data: bytes) -> list[bytes]:
    """The contents of each slot that is undamaged."""
    return [contents for offset in (0, SLOT_BYTES) if (contents := _contents(data, offset)) is not None]


def encode(contents: bytes) -> bytes:
    """A whole file that holds these contents."""
    return 2 * _slot(contents).ljust(SLOT_BYTES, b"\0")


def create(path: Path, contents: bytes) -> None:
    """Takes the room. It writes every byte, since a sparse file would reserve nothing."""
    write_whole(path, encode(contents))


def rewrite(path: Path, contents: bytes) -> None:
    try:
        slot = _slot(contents)
        with path.open("r+b") as file:
            data = file.read()
            for offset in sorted((0, SLOT_BYTES), key=lambda offset: _contents(data, offset) is not None):
                file.seek(offset)
                file.write(slot)
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
