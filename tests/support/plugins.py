"""Plug-ins for tests: the manual's example, and a way to load one without leaving it to later tests."""

import contextlib
import re
import sys
from pathlib import Path
from unittest import mock

from firedamp.experiments.experiment import EXPERIMENTS
from firedamp.judge.check import CHECKS
from firedamp.spec import plugin_loader
from firedamp.spec.plan import FAULT_KINDS

EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/plugins.md").read_text())[1]


@contextlib.contextmanager
def forgotten_afterwards():
    with contextlib.ExitStack() as stack:
        for known in plugin_loader._loaded, *(each._loaded() for each in (CHECKS, FAULT_KINDS, EXPERIMENTS)):
            stack.enter_context(mock.patch.dict(known))
        try:
            yield
        finally:
            for plugin in plugin_loader.loaded():
                sys.modules.pop(plugin.module, None)
