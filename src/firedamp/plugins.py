"""The names that a plug-in imports. docs/plugins.md says how to write one."""

from firedamp.chaos.fault import TrafficFault, register_fault
from firedamp.chaos.sender import Proof, Sender
from firedamp.drive.driver import Driver
from firedamp.experiments.experiment import Experiment, register_experiment
from firedamp.judge.check import Check, Found, NotCovered, Result, Row, RowCheck, Run, register_check
from firedamp.judge.columns import Columns
from firedamp.judge.missing import Missing
from firedamp.record.manifest import Manifest
from firedamp.record.summary import Finding
from firedamp.spec.plan import Fault
from firedamp.traffic.prompt_model import Prompt
from firedamp.traffic.traces.formats import Lines, TraceFormat, register_trace_format
from firedamp.traffic.traces.formats import Row as TraceRow
from firedamp.wire.dialect import Body, Dialect, EventStatus, RequestOptions, json_body, register_dialect
from firedamp.wire.reply import Reply
from firedamp.wire.transcript import Transcript

__all__ = [
    "Body",
    "Check",
    "Columns",
    "Dialect",
    "Driver",
    "EventStatus",
    "Experiment",
    "Fault",
    "Finding",
    "Found",
    "Lines",
    "Manifest",
    "Missing",
    "NotCovered",
    "Prompt",
    "Proof",
    "Reply",
    "RequestOptions",
    "Result",
    "Row",
    "RowCheck",
    "Run",
    "Sender",
    "TraceFormat",
    "TraceRow",
    "TrafficFault",
    "Transcript",
    "json_body",
    "register_check",
    "register_dialect",
    "register_experiment",
    "register_fault",
    "register_trace_format",
]
