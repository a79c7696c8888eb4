"""The names that a plug-in imports. docs/plugins.md says how to write one."""

from firedamp.judge.check import Check, Found, NotCovered, Result, Row, RowCheck, Run, register
from firedamp.judge.columns import Columns
from firedamp.judge.missing import Missing
from firedamp.record.manifest import Manifest
from firedamp.record.summary import Finding
from firedamp.wire.reply import Reply

__all__ = [
    "Check",
    "Columns",
    "Finding",
    "Found",
    "Manifest",
    "Missing",
    "NotCovered",
    "Reply",
    "Result",
    "Row",
    "RowCheck",
    "Run",
    "register",
]
