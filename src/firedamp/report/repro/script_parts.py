"""What all repro scripts share. The writer pastes all that follows the first import."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import string
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from firedamp.report.repro.script_connection import Untested


def fresh_code(pairs: int) -> str:
    """Digits and letters alternate, so that every code of one length costs the same number of tokens."""
    return "".join(random.choice(string.digits) + random.choice(string.ascii_lowercase) for _ in range(pairs))


def fresh_lines(block: dict[str, Any], code: str, count: int) -> list[str]:
    """Returns at least so many lines, in whole blocks, each with a new address."""
    lines: list[str] = []
    while len(lines) < count:
        words = random.sample(block["words"], len(block["words"]))
        lines += [f"{fresh_code(4)}: {line}" for line in block["text"].format(*words, code=code).splitlines()]
    return lines


def body_of(request: dict[str, Any], tenant: dict[str, Any]) -> dict[str, Any]:
    """A field whose value was not stored goes only where its variable is set."""
    body = dict(request["body"])
    for name, variable in tenant["body_env"].items():
        if body.pop(name, None) is not None and variable in os.environ:
            try:
                body[name] = json.loads(os.environ[variable])
            except ValueError:
                body[name] = os.environ[variable]
    return body


def headers_of(tenant: dict[str, Any], which_key: str = "own") -> dict[str, str]:
    headers = {"Content-Type": "application/json", "User-Agent": "firedamp-repro"}
    own_key = os.environ.get(tenant["key_env"]) or os.environ.get("API_KEY", "")
    if key := {"own": own_key.strip(), "wrong": f"wrong-{fresh_code(5)}", "none": ""}[which_key]:
        headers["Authorization"] = f"Bearer {key}"
    for name, value in tenant["headers"].items():
        with contextlib.suppress(KeyError):  # one with a $VARIABLE goes only where that is set, and with a good key
            headers[name] = string.Template(value).substitute(os.environ if which_key == "own" else {})
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise Untested("a key or header is not one line of ASCII text")  # Python's own error would quote it
    return headers


def main(case: dict[str, Any], about: str | None, reproduce: Callable[[str], str | None]) -> int:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", nargs="?", default=case.get("url"), help="default: %(default)s")
    url = parser.parse_args().url
    try:
        if not url:
            raise Untested("give the target's URL as the argument; it may hold a secret, so it is not here")
        if unset := [f"${name}" for name in case["hidden"] if name not in os.environ]:
            print(f"Unlike the run, this sends no header or body field for what is not set: {', '.join(unset)}")
        if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname or "@" in url:
            raise Untested("give a URL like http://host:8000")
        found = reproduce(url)
        print(f"THE FAULT SHOWED: {found}." if found else "The fault did not show.")
        return 1 if found else 0
    except (Exception, KeyboardInterrupt) as error:  # Python's own status for a crash is 1, which would be a verdict
        print(f"COULD NOT TEST: {error if isinstance(error, Untested) else type(error).__name__}", file=sys.stderr)
        return 2
