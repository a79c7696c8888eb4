"""Turns what the user typed as TARGET into a target, starting the lab where that is meant."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from firedamp.runner.options import Options
from firedamp.spec.errors import InputError, StartError
from firedamp.spec.redaction import HIDDEN
from firedamp.spec.target import Target, load_target
from firedamp.spec.urls import base_url

_LAB_STARTS_WITHIN_S = 120.0  # the lab gives up on its own nodes sooner
_BAD_USAGE = 2
_URL_RECOVERS_WITHIN_S = 60.0


def recovery_s(target: Target, options: Options) -> float:
    """Returns how long to wait for a wedged target. We restart nothing at a bare URL, so no model has to load."""
    return _URL_RECOVERS_WITHIN_S if "://" in options.target else target.recover_within_s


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
        # It may be a URL that lacks its scheme, with a token in its path or query.
        is_file_name = text.endswith((".yaml", ".yml", ".json")) and "?" not in text
        shown = text if is_file_name else re.sub(r"(?s)([/?]).*", rf"\1{HIDDEN}", text)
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
            yield load_target(_target_file(lab, errors))
        finally:
            lab.terminate()


def _target_file(lab: subprocess.Popen[str], errors: IO[str]) -> Path:
    """Waits for the lab to serve. Only a lab that refuses its flags is bad input."""
    assert lab.stdout
    timeout = threading.Timer(_LAB_STARTS_WITHIN_S, lab.kill)
    began_at = time.monotonic()
    timeout.start()
    try:
        _url, path = lab.stdout.readline(), lab.stdout.readline().strip()
        if path:
            return Path(path)
        status = lab.wait()
    finally:
        timeout.cancel()
    errors.seek(0)
    said = errors.read().strip()
    if status == _BAD_USAGE:
        raise InputError(f"the lab did not start: {said.removeprefix('firedamp: ')}")
    ended = f"it was ended by signal {-status}" if status < 0 else f"it exited with status {status}"
    if time.monotonic() - began_at >= _LAB_STARTS_WITHIN_S:
        ended = f"it was not serving after {_LAB_STARTS_WITHIN_S:g} s; try again with less load on this machine"
    last_line = said.rpartition("\n")[2].removeprefix("firedamp: ")
    raise StartError(f"the lab did not start: {last_line if last_line and status > 0 else ended}")
