"""Hunts in this process, and their scripts on a Python that has no packages."""

import subprocess
import sys

from support.runs import Run

import firedamp


def hunt(target, out, **flags):
    flags = {"ray": "off", "seed": 1, "no_floor": True, "duration": 60, "max_findings": 1, "yes": True} | flags
    return Run(firedamp.hunt(target=getattr(target, "url", target), out=out, **flags).folder)


def findings(run):
    return run.summary["hunt"]["findings"]


def script(path, url, timeout_s=600):
    command = [sys.executable, "-I", "-S", str(path), url]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout_s, check=False)
