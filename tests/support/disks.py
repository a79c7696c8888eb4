"""A real disk that is small enough to fill."""

import contextlib
import os
import subprocess

from support.components import require


@contextlib.contextmanager
def small_disk(disk):
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]
    require(os.geteuid() == 0 and not subprocess.run(mount, check=False).returncode, "a tmpfs, which takes root,")
    try:
        yield disk
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", 0) as filler:
        while True:
            filler.write(bytes(1 << 20))
