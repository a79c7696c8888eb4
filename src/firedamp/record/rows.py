"""Recipes and records, and the Arrow schema that stores them. docs/run-folder.md describes each column."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal

import msgspec
import pyarrow as pa
from msgspec import Struct, inspect

RequestRole = Literal["workload", "calibration", "probe", "audit", "fault"]
# How the exchange ended, as the driver saw it. An intent is a record that still says `lost`.
Ending = Literal["replied", "cancelled", "deadline", "cut", "unsent", "lost"]
Arm = Literal["plant", "replant", "flood", "cross", "cold", "control"]
Place = Literal["own", "public", "shared", "first_turn", "turn", "result", "own_answer", "written_answer"]
CallDamage = Literal[
    "missing_call",
    "extra_call",
    "unparsed_call",
    "mixed_calls",
    "wrong_tool",
    "broken_arguments",
    "wrong_schema",
    "wrong_arguments",
]
Damage = Literal[
    "garbage",
    "garbage_after_line",
    "broken_word",
    "loop",
    "lost_piece",
    "repeated_piece",
    "wrong_line",
    "invented_line",
    "missing_line",
    "stopped_early",
    CallDamage,
]
IMPOSSIBLE_DAMAGE = ("garbage", "broken_word")  # which no sound model does
PARSERS_DAMAGE = ("broken_arguments", "mixed_calls", "unparsed_call")
MOST_REPLICAS, OTHER_REPLICAS = 64, "(others)"
OUTCOMES = ("useful", "refused", "forbidden", "unproven", "cancelled", "unsent", "lost")


class Part(Struct, frozen=True):
    """Text that stands before a request's own document, and that other requests may hold too.

    A `result` is a tool's, and comes with the call that it answers. A `passage` of the corpus is sent to be counted.
    A `preamble` is `pad_words` words of a token each, and then one more that `reply_words` chooses.
    """

    kind: Literal["system", "public", "shared", "turn", "result", "passage", "preamble"]
    document: int  # among the public ones, or among its owner's; for a turn or a result, a request's number
    owner: str | None = None  # the tenant or group whose dye it holds
    blocks: int = 0
    pad_words: int = 0
    reply_words: int = 0  # of the scripted answer that ends a turn


class Recipe(Struct, kw_only=True):
    """What one request is. Its bytes are a pure function of this and `run.json`."""

    number: int
    role: RequestRole
    tenant: str
    group: str | None = None  # the sharing group, which the target is told; none in an unsalted request
    phase: str | None = None
    due_s: float | None = None  # from the start of its phase; none where it is sent as soon as there is room
    document: int  # the number of the request that first sent this document
    author: str | None = None  # whose dye the document holds, if not the tenant's
    parts: list[Part] = []
    tools: bool = False
    blocks: int
    pad_words: int = 0
    needle_block: int | None = None  # the needle stands before this block
    ask: Literal["lines", "copy", "repeat", "call", "calls", "echo", "free", "brief"] = "echo"
    ticket_word: bool | None = None  # a dye word stands before the ticket's code
    lines: list[int] = []  # asked for, counted through the whole prompt: any single ones, then the two ends of a range
    asked_in: Place | None = None
    asked_at: int | None = None  # about how many tokens stand before the first of them
    prompt_tokens: int
    new_tokens: int  # those that this run has not sent before, which the floor covers
    output_tokens: int
    stream: bool = True
    temperature: float = 0.0
    padding: list[str] = []  # the fields that ask the target to use all of `output_tokens`
    omitted: list[str] = []  # optional fields left out; `max_completion_tokens` stands in for `max_tokens`
    endpoint: str | None = None  # a dialect's name, if not the target's
    model: str | None = None  # if not the target's
    credential: Literal["own", "wrong", "none", "revoked", "expired"] = "own"
    manner: Literal["plain", "stalled_upload", "slow_reader", "interrupted"] = "plain"
    sent_by: str | None = None  # the fault, or the audit's step, whose traffic this is
    arm: Arm | None = None  # its part in a reuse audit or a trial
    patience_s: float | None = None  # cuts its deadline short
    turn: int = 1
    attempt: int = 1
    waited_s: float = 0.0  # by a retry, since its first attempt was due
    lengthened: bool = False  # the prompt asked for could not hold its marks
    session: int | None = None  # the number of its session's first request
    subagent: int | None = None  # counted from 1 among those that were forked together
    session_step: Literal["first", "part_way", "next", "compacted"] | None = None
    reusable_tokens: int | None = None  # of a session's prompt: what a cache that forgets nothing would hold
    session_s: float | None = None  # in the last turn of a whole session: how long ago its first was sent
    trial: int | None = None  # of the isolation experiment that `sent_by` names
    variant: str | None = None  # of that experiment
    twin: int | None = None  # the request whose ticket it has, if not its own
    client_id: int | None = None  # the request under whose id it is sent, in every place that takes one
    image: int | None = None  # the request whose needle its image shows
    image_id: int | None = None  # the request whose `uuid` that image has
    adapter: str | None = None
    pin: str | None = None  # the replica that it is sent to
    episode: int | None = None  # all requests of one play of an episode have the same
    event: str | None = None  # its name in that episode
    choices: int | None = None  # if more than one
    logprobs: int | None = None  # how many of the likeliest tokens it asks for
    stop: list[str] | None = None


class Mark(Struct):
    """A canary seen in a reply, and where it was planted."""

    text: str
    kind: Literal["dye", "code", "ticket", "needle", "shared"]
    source_tenant: str  # or the group that owns a shared document
    source_request: str | None  # dye belongs to a tenant, not to one request
    in_prompt: bool


class Fact(Struct, frozen=True):
    """A number that a check took from a reply. It is never text, which might hold a secret or a stranger's words."""

    name: str  # of the check
    value: float | None
    error: str | None = None  # the type of the exception, if the check raised one


class Record(Recipe, kw_only=True):
    """What was due, what was sent and what came back. Facts only: the judge adds its own columns."""

    request_id: str
    worker: int
    ending: Ending = "lost"
    sent_at: datetime | None = None
    sent_s: float = 0.0  # on the run's clock
    late_s: float = 0.0
    connect_s: float = 0.0  # from the send to the start of the upload, from which tokens are timed
    # The most that the driver's own stalls can have added to `total_s`, and to `first_token_s`.
    stalled_s: float = 0.0
    first_token_stalled_s: float = 0.0
    deadline_s: float = 0.0
    faults: list[str] = []
    node_fault: bool = False
    calm_period: int = 0  # how many times the target had recovered from faults before this was sent
    credential_refused_before: bool = False
    in_grace: bool = False  # its key was revoked too lately to be refused yet
    neighbours: int | None = None  # other requests of its driver in flight, as it began or ended
    resent: bool | None = None  # on a new connection, since a kept one had gone stale
    hung_up_in: Literal["upload", "prefill", "decode"] | None = None

    status: int | None = None
    refusal: str | None = None
    refused_by: Literal["engine", "gateway"] | None = None  # none where the error does not tell
    retry_after_s: float | None = None
    finish_reason: str | None = None
    first_token_s: float | None = None
    first_answer_s: float | None = None  # of the first token that is not reasoning
    last_token_s: float | None = None
    # The gaps between a stream's chunks, as a histogram on the scale of steps.py.
    gap_steps: list[int] | None = None
    gap_counts: list[int] | None = None
    longest_gap_s: float | None = None  # that the target surely made
    longest_gap_unseen_s: float | None = None  # how much longer it may have been, while the driver stood still
    total_s: float | None = None
    server_request_id: str | None = None
    server_model: str | None = None
    replica: str | None = None
    replayed: bool | None = None  # a gateway says that the response came from its cache
    server_prompt_tokens: int | None = None
    server_cached_tokens: int | None = None
    server_output_tokens: int | None = None
    server_reasoning_tokens: int | None = None
    answer_chars: int = 0
    reasoning_chars: int = 0
    degenerate: bool = False
    marks: list[Mark] = []
    own_code: bool = False
    needle_found: bool = False
    verified_tokens: int | None = None
    damage: Damage | None = None
    wrong_at: int | None = None  # characters into `answer`
    answer: str | None = None
    error: str | None = None
    answer_digest: int | None = None  # of its opening, in a trial
    facts: list[Fact] | None = None

    @property
    def ended_s(self) -> float:
        return self.sent_s + (self.total_s or 0.0)


def request_id(number: int) -> str:
    return f"r{number}"


def _arrow_type(kind: inspect.Type) -> pa.DataType:
    match kind:
        case inspect.UnionType():
            return _arrow_type(next(member for member in kind.types if not isinstance(member, inspect.NoneType)))
        case inspect.ListType():
            return pa.list_(_arrow_type(kind.item_type))
        case inspect.StructType():
            return pa.struct([(field.name, _arrow_type(field.type)) for field in kind.fields])
    return {
        inspect.IntType: pa.int64(),
        inspect.FloatType: pa.float64(),
        inspect.BoolType: pa.bool_(),
        inspect.StrType: pa.string(),
        inspect.LiteralType: pa.string(),
        inspect.DateTimeType: pa.timestamp("us", tz="UTC"),
    }[type(kind)]


_RECORD = _arrow_type(inspect.type_info(Record))
JUDGEMENT = pa.schema(
    {
        "floor_s": pa.float64(),
        "outcome": pa.string(),
        "on_time": pa.bool_(),
        "findings": pa.list_(pa.string()),
        "warnings": pa.list_(pa.string()),
    }
)
SCHEMA = pa.schema([*_RECORD, *JUDGEMENT])
# Columns that older runs lack, where they read as null. A file that lacks any other is damaged.
ADDED_COLUMNS = frozenset(
    {"facts", "lines", "asked_in", "asked_at", "ticket_word", "neighbours", "verified_tokens", "damage", "wrong_at"}
    | {"model", "session", "subagent", "session_step", "reusable_tokens", "session_s"}
    | {"trial", "variant", "twin", "client_id", "image", "image_id", "adapter", "pin"}
    | {"replica", "replayed", "answer_digest"}
    | {"episode", "event", "choices", "logprobs", "stop"}
    | {"resent", "first_answer_s", "gap_steps", "gap_counts", "longest_gap_s", "longest_gap_unseen_s"}
)


def to_table(records: Sequence[Record]) -> pa.Table:
    """Rows that are yet to be judged."""
    rows = msgspec.to_builtins(records, builtin_types=(datetime,))
    return pa.Table.from_struct_array(pa.array(rows, pa.struct(SCHEMA)))


def to_record(row: Mapping[str, object]) -> Record:
    """Reads a stored row. A column that its run lacked takes the field's default."""
    return msgspec.convert({name: value for name, value in row.items() if value is not None}, Record)


def with_columns(rows: pa.Table, **columns: object) -> pa.Table:
    for name, values in columns.items():
        field = SCHEMA.field(name)
        array = (
            values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, field.type, from_pandas=True)
        )
        rows = rows.set_column(rows.schema.get_field_index(name), field, array)
    return rows
