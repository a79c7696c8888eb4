"""Turns what the user typed as TARGET into a target, starting the lab where that is meant."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from firedamp.conduct.options import Options
from firedamp.spec.errors import InputError
from firedamp.spec.harmless import HIDDEN
from firedamp.spec.target import Target, base_url, load_target


def is_lab(text: str) -> bool:
    return text == "lab" or text.startswith("lab:")


@contextmanager
def open_target(options: Options) -> Iterator[Target]:
    text = options.target
    if is_lab(text):
        with _lab(options) as target:
            yield target
    elif "://" in text or ("@" in text and not Path(text).is_file()):
        try:
            url = base_url(text)
        except ValueError as error:
            raise InputError(f"--target: {error}") from None
        yield Target(url=url)
    elif Path(text).expanduser().is_file():
        yield load_target(Path(text).expanduser())
    else:
        # It may be a URL that lacks its scheme, with a token in its path.
        host, slash, _ = text.partition("/")
        shown = f"{host}/{HIDDEN}" if slash and not text.endswith((".yaml", ".yml", ".json")) else text
        raise InputError(
            f"--target {shown}: no such file; give a target file, a URL like http://host:8000, lab or lab:DEFECT"
        )


@contextmanager
def _lab(options: Options) -> Iterator[Target]:
    """The lab is a subprocess that writes an ordinary target file. The flags for limits set its sizes."""
    flags = ["--port=0", f"--parent={os.getpid()}", f"--keys={0 if options.api_key_env else 4}"]
    flags += [f"--defect={name}" for name in options.target.partition(":")[2].split(",") if name]
    sizes = {"context-tokens": options.context_tokens, "pool-tokens": options.pool_tokens}
    flags += [f"--{name}={value}" for name, value in sizes.items() if value]
    with (
        tempfile.TemporaryFile("w+") as errors,
        # In a session of its own, so that Ctrl-C reaches the run first.
        subprocess.Popen(
            [sys.executable, "-m", "firedamp", "lab", *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as lab,
    ):
        try:
            assert lab.stdout
            _url, path = lab.stdout.readline(), lab.stdout.readline().strip()
            if not path:
                lab.wait()
                errors.seek(0)
                raise InputError(f"the lab did not start: {errors.read().strip().removeprefix('firedamp: ')}")
            yield load_target(Path(path))
        finally:
            lab.terminate()
