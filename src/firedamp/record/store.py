"""Where run folders are kept: on a disk, or in an S3 store. What differs between the two is here."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from firedamp.record.s3 import Address
from firedamp.spec.errors import InputError

Location = Path | Address

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):/(/?)", re.IGNORECASE)  # a Path keeps only one of the slashes
_AT_ONCE = 32


def locate(named: str | os.PathLike[str] | Address) -> Location:
    if isinstance(named, Address):
        return named
    if not (found := _SCHEME.match(text := os.fspath(named))):
        return Path(text)
    if found[1].lower() != "s3":
        raise InputError(f"a run folder is a path or an s3:// address; {found[1]}:// is neither")
    if not found[2]:
        raise InputError("an S3 address begins with s3://; in Python give it as a string, since Path drops a slash")
    return Address.parse(text)


def on_disk(named: str | os.PathLike[str], flag: str) -> Path:
    if found := _SCHEME.match(os.fspath(named)):
        raise InputError(f"{flag} takes a path on this machine here, not an address like {found[1]}://")
    return Path(named)


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "firedamp"


def check_writable(folder: Location) -> None:
    if folder.is_file():
        raise InputError(f"--out {folder} is a file, not a folder")
    if isinstance(folder, Address):
        folder.check_bucket()
        return
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--out {folder}: cannot write in {nearest}")


def make_private(folder: Location) -> None:
    """Makes a folder for its owner alone. One that holds other things keeps its mode: our files are private."""
    if isinstance(folder, Path):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            folder.chmod(0o700)


def write_whole(path: Location, data: bytes | pa.Buffer) -> None:
    """Writes a file atomically. On a disk, only its owner may read it."""
    if isinstance(path, Address):
        path.write_bytes(data)
        return
    draft = None
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", suffix=".tmp", delete=False) as file:
            draft = Path(file.name)
            file.write(data)
        draft.replace(path)
    except OSError as error:
        if draft:
            draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def listed(folder: Location, pattern: str) -> list[Location]:
    found: Iterable[Location] = folder.glob(pattern)
    return sorted(found, key=lambda path: path.name)


def remove(files: Iterable[Location]) -> None:
    """Deletes many files at once, since each takes a store several round trips, and new rows wait meanwhile."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(lambda file: file.unlink(missing_ok=True), files))


def remove_tree(folder: Location) -> None:
    """Deletes a folder with all that it holds, and follows no link."""
    if isinstance(folder, Address):
        folder.remove_tree()
    else:
        shutil.rmtree(folder)


def is_link(path: Location) -> bool:
    return isinstance(path, Path) and path.is_symlink()


def modified_ns(file: Location) -> int:
    return file.modified_ns() if isinstance(file, Address) else file.stat().st_mtime_ns


def local_folder(folder: Location) -> Path:
    """Where to put a file that the user is to run: in the folder, or here if that is in a store."""
    return folder if isinstance(folder, Path) else Path()


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


@contextmanager
def explained(opening: str) -> Iterator[None]:
    """Turns trouble with a disk or a store into a message for the user, such as "cannot read FILE: why"."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{opening} {describe_os_error(error)}") from None
