"""The names that a plug-in imports. docs/plugins.md says how to write one."""

from firedamp.chaos.backends.process import OnProcess, living, send_signal
from firedamp.chaos.fault import NodeFaultKind, TrafficFault, register_fault
from firedamp.chaos.nodes import NodeBackend, new_undo, register_node_backend
from firedamp.chaos.sender import Proof, Sender
from firedamp.drive.driver import Driver
from firedamp.experiments.experiment import Experiment, register_experiment
from firedamp.judge.check import Check, Found, NotCovered, Result, Row, RowCheck, Run, register_check
from firedamp.judge.columns import Columns
from firedamp.judge.missing import Missing
from firedamp.record.journal import Identity, Undo
from firedamp.record.manifest import Manifest
from firedamp.record.summary import Finding
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Fault
from firedamp.spec.target import Node, Target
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
    "Identity",
    "InputError",
    "Lines",
    "Manifest",
    "Missing",
    "Node",
    "NodeBackend",
    "NodeFaultKind",
    "NotCovered",
    "OnProcess",
    "Prompt",
    "Proof",
    "Reply",
    "RequestOptions",
    "Result",
    "Row",
    "RowCheck",
    "Run",
    "Sender",
    "Target",
    "TraceFormat",
    "TraceRow",
    "TrafficFault",
    "Transcript",
    "Undo",
    "json_body",
    "living",
    "new_undo",
    "register_check",
    "register_dialect",
    "register_experiment",
    "register_fault",
    "register_node_backend",
    "register_trace_format",
    "send_signal",
]
