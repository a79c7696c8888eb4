"""One request, from its intent to its record."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from datetime import UTC, datetime

from firedamp.drive.additions import NOTHING_MORE, Additions
from firedamp.drive.bodies import Bodies
from firedamp.drive.corpus_mask import CorpusMask
from firedamp.drive.key_refresher import Refresher
from firedamp.drive.padding import PaddingFallback
from firedamp.drive.protocols import LEASE_S, Lease
from firedamp.drive.stalls import Delay, Stalls
from firedamp.judge.check import checks_with_facts, facts_of
from firedamp.record.manifest import CALLS, Manifest
from firedamp.record.rows import MOST_REPLICAS, OTHER_REPLICAS, Ending, Record
from firedamp.spec.keys import Keys
from firedamp.traffic.degeneration import is_degenerate
from firedamp.traffic.garbage import is_salad
from firedamp.traffic.grading import grade
from firedamp.traffic.history import Answer
from firedamp.traffic.lines import Document, Line, line_of
from firedamp.traffic.own_answers import is_sound
from firedamp.traffic.tasks import CODE_LINES, asked_lines, line_tokens
from firedamp.traffic.tool_calls import grade_calls
from firedamp.wire.client import Client
from firedamp.wire.http.errors import NotSent, StaleConnection
from firedamp.wire.replicas import direct_nodes
from firedamp.wire.reply import Reply, ReplyParser
from firedamp.wire.reply_limits import extras_of, reply_limits
from firedamp.wire.values import load_object

MAX_ANSWER_CHARS = 1 << 16  # that are stored; all of a reply is searched
MAX_ERROR_CHARS = 2000
MAX_NAME_CHARS = 200
DIGESTED_CHARS = 120
SLOW_READ_PAUSE_S = 0.5
OVERRUN_AT_DEADLINE = 2
_SOONEST_S = 1e-6
_READ_WITHIN_S = 0.015  # of its end, by a driver that has not stalled
_MOST_REPRIEVES = 3  # a driver that is always behind must still end its requests


def _apart(content: str, *, opens_in_reasoning: bool) -> tuple[str, str]:
    """Splits off the reasoning that an engine with no reasoning parser leaves in the answer."""
    thought, closed, answer = content.partition("</think>")
    return (
        (thought, answer) if closed or opens_in_reasoning or content.lstrip().startswith("<think>") else ("", content)
    )


class DriverContext:
    """What all of one driver's flights share."""

    def __init__(self, manifest: Manifest, keys: Keys) -> None:
        self.manifest = manifest
        self.keys = keys
        self.refresher = Refresher(keys)
        # A key that is to be revoked is never refreshed, or its successor would be rightly answered.
        self.lasting_tenants = set(manifest.scenario.lasting_tenants)
        self.bodies = Bodies(manifest)
        self.canaries = self.bodies.canaries
        direct = direct_nodes(manifest.target) if manifest.audit else []
        urls: dict[str | None, str | None] = {None: None, **{node.name: node.url for node in direct}}
        self.clients = {name: Client.to(manifest.target, keys, url) for name, url in urls.items()}
        self._replicas: set[str] = set()
        self.corpus_mask = CorpusMask(manifest.corpus.passages if manifest.corpus else ())
        self.stalls = Stalls()
        self.by_model = manifest.by_model()
        self.padding = {name: PaddingFallback(each) for name, each in self.by_model.items()}
        self.checks_with_facts = checks_with_facts()
        stated = {tenant.name: manifest.target.body | tenant.body for tenant in manifest.scenario.tenants}
        self.extras = {name: extras_of(body) for name, body in stated.items()}
        self.padded_tenants = {
            name for name, body in stated.items() if body.get("ignore_eos") or body.get("min_tokens")
        }

    def bounded(self, replica: str | None) -> str | None:
        """Returns a replica's name, unless there have been too many: a header may be new in each reply."""
        if replica and len(self._replicas) < MOST_REPLICAS:
            self._replicas.add(replica)
        return replica if replica is None or replica in self._replicas else OTHER_REPLICAS


class Exchange:
    done: asyncio.Task[Record]  # set by the driver
    _sent_at: float
    _delay: Delay  # from when it is sent

    def __init__(self, record: Record, context: DriverContext, additions: Additions = NOTHING_MORE) -> None:
        self.record = record
        self.answer: Answer | None = None  # of a session's turn, if it is fit to be sent back
        self.reply_id: str | None = None  # whole, as the server gave it
        self._additions, self._history = additions, additions.history
        self.parser = ReplyParser(context.bodies.dialect(record), on_first_token=self._note_first_token)
        self._context, self._manifest = context, context.by_model[record.model]
        self._planted = context.canaries.planted(record)
        self._deadline_at = 0.0
        self._zero_unix_s: float | None = None
        self._transfer: asyncio.Task[float | None] | None = None
        self._hung_up = False
        self._upload_began = False
        self._padding_error = ""  # with which a first attempt was refused
        self.launched_at = time.monotonic()
        self.uploaded = False  # or stalled, where that is its manner
        self.on_answering: Callable[[], None] | None = None

    def meet(self, lease: Lease) -> None:
        """Notes the faults that are under way. The deadline starts afresh once their allowed recovery is over."""
        self.record.faults = list(dict.fromkeys(self.record.faults + lease.faults))
        self.record.node_fault |= lease.node_fault
        self._zero_unix_s = lease.zero_unix_s
        excused_s = lease.excused_s
        if self.record.role == "fault" and self.record.patience_s and not self.parser.answering:
            # Its own fault is no excuse for silence, and another is one only while it lasts.
            if self._deadline_at and lease.faults == [self.record.sent_by]:
                return
            excused_s = LEASE_S
        self._deadline_at = max(self._deadline_at, time.monotonic() + excused_s + self.record.deadline_s)

    def allow_more(self, seconds: float) -> None:
        """Puts its deadline off."""
        self.record.deadline_s += seconds
        self._deadline_at += seconds

    def _on_runs_calendar(self, at: float) -> datetime:
        if self._zero_unix_s is None:  # this is the run's own process
            return datetime.now(UTC)
        return datetime.fromtimestamp(self._zero_unix_s + self.record.sent_s + at - self.launched_at, UTC)

    def hang_up(self) -> None:
        self._hung_up = True
        if self._transfer:
            self._transfer.cancel()

    async def run(self, due_at: float | None) -> None:
        record, context = self.record, self._context
        if refreshes := record.tenant in context.lasting_tenants:
            await context.refresher.before_sending(record.tenant)
        if self._hung_up:
            record.ending = "cancelled"
            return
        body = context.bodies.build(record, self._planted, self._history, self._additions.fields)
        added = self._additions.fields or context.bodies.asking_for(record)
        extras = extras_of(added) if added else context.extras[record.tenant]
        self.parser.replica_header = context.manifest.target.replica_header
        self.parser.opens_in_reasoning = self._manifest.opens_in_reasoning
        self.parser.limits = reply_limits(record.output_tokens, record.prompt_tokens, body.size, extras)
        stall_at = body.size // 2 if record.manner == "stalled_upload" else None
        body = body._replace(stall_at=stall_at, on_begun=self._note_begun, on_sent=self._note_uploaded)
        bad_keys = {"wrong": f"wrong-{context.manifest.nonce}", "none": None}
        key = bad_keys.get(record.credential, context.keys.of(record.tenant))
        headers = context.keys.public_headers if record.credential in bad_keys else context.keys.headers
        self._sent_at = started_at = time.monotonic()
        record.sent_at = self._on_runs_calendar(started_at)
        record.late_s = max(0.0, started_at - due_at) if due_at else 0.0
        self._delay = Delay(context.stalls, record.late_s)
        self._transfer = transfer = asyncio.create_task(
            context.clients.get(record.pin, context.clients[None]).chat(
                body,
                self.parser,
                key=key,
                request_id=context.bodies.request_id(record),
                started_at=started_at,
                read_pause_s=SLOW_READ_PAUSE_S if record.manner == "slow_reader" else 0,
                headers=context.bodies.headers(record, headers(record.tenant)),
                public_query=record.credential in bad_keys,
                read_path=self._additions.read_path,
                # Any other request may be one of a few probes, which a balancer must be free to spread.
                keep_alive=context.manifest.target.keep_alive and record.role == "workload" and not record.resent,
            )
        )
        await self._until_deadline(transfer)
        ending: Ending = "replied"
        ended_at = None
        if transfer.cancel():
            await asyncio.wait([transfer])
            # A stream that is well past its budget has not hung, however slowly it got there.
            overran = self.parser.chunks > OVERRUN_AT_DEADLINE * record.output_tokens * extras.choices
            ending = "cut" if overran else "deadline"
        elif transfer.cancelled():
            ending = "cancelled"
            uploading = not self.uploaded or stall_at is not None
            record.hung_up_in = "decode" if self.parser.answering else "upload" if uploading else "prefill"
        elif isinstance(error := transfer.exception(), StaleConnection):
            record.resent = True
            await self._run_again(due_at)
            return
        elif isinstance(error, NotSent):
            record.ending, record.error = "unsent", str(error)
            return
        elif error:
            self.parser.fail(f"{type(error).__name__}: {error}")
        elif self.parser.has_enough:
            ending = "cut"
        else:
            ended_at = transfer.result()
        # A stall is later taken off the total, so it must be in it.
        if not ended_at or time.monotonic() - ended_at > _READ_WITHIN_S:
            ended_at = time.monotonic()
        total_s = max(record.connect_s + _SOONEST_S, ended_at - started_at)
        stalled_s = self._delay.so_far_s
        reply, no_key = self.parser.finish(total_s), None
        if ending == "replied" and context.padding[record.model].mend(record, reply):
            self._padding_error = reply.error
            await self._run_again(due_at)
            return
        if self._padding_error:  # which is searched and stored, like any other text
            reply.error = f"{reply.error}\n(sent again without min_tokens, after: {self._padding_error})".lstrip()
        if reply.refusal == "credentials" and record.credential == "own" and refreshes:
            await context.refresher.after_refusal(record.tenant, key)
            no_key = context.refresher.failure(record.tenant)
        # Nothing may wait from here on: an intent that was packed meanwhile would be a second result.
        record.ending, record.total_s, record.stalled_s = ending, total_s, stalled_s
        self._note(reply)
        record.answer, record.error = map(context.corpus_mask.masked, (record.answer, record.error))
        if record.refusal == "transport" and record.status is None and self._upload_began and not self.uploaded:
            record.error = f"{record.error} (during the upload of {body.size:,} bytes, as a body cap may do)"
        if record.refusal == "credentials" and record.credential == "own" and key != context.keys.of(record.tenant):
            record.credential = "expired"
        if no_key:
            record.error = f"{record.error or 'refused'} (no new key could be fetched: {no_key})"

    async def _run_again(self, due_at: float | None) -> None:
        self.parser = ReplyParser(self.parser.dialect, on_first_token=self._note_first_token)
        self._upload_began = self.uploaded = False
        await self.run(due_at)

    async def _until_deadline(self, transfer: asyncio.Task[float | None]) -> None:
        """The target gets back the time that we may have cost it. Its answer may be waiting to be read."""
        reprieve_s = 0.0
        for _ in range(1 + _MOST_REPRIEVES):
            while not transfer.done() and (left_s := self._deadline_at + reprieve_s - time.monotonic()) > 0:
                await asyncio.wait([transfer], timeout=left_s)
            if transfer.done() or self._delay.so_far_s <= reprieve_s:
                return
            reprieve_s = self._delay.so_far_s

    def _note_first_token(self) -> None:
        record = self.record
        record.first_token_stalled_s = self._delay.so_far_s
        if self.on_answering:
            self.on_answering()
        if record.manner == "interrupted":
            asyncio.get_running_loop().call_soon(self.hang_up)
        if record.patience_s:  # which is for silence: a slow answer gets its whole deadline
            deadline_s = self._context.manifest.scenario.deadline.seconds(record.prompt_tokens, record.output_tokens)
            self._deadline_at += deadline_s - record.deadline_s
            record.deadline_s = deadline_s

    def _note_begun(self) -> None:
        self._upload_began = True
        self.record.connect_s = time.monotonic() - self._sent_at

    def _note_uploaded(self) -> None:
        self.uploaded = True
        self._delay.note_uploaded()

    def _note(self, reply: Reply) -> None:
        record, context = self.record, self._context

        def safe(text: str | None, limit: int) -> str | None:
            return context.keys.redact(text)[:limit] if text else None

        is_spent = (reply.completion_tokens or 0) >= record.output_tokens
        if is_spent and reply.finish_reason == "stop" and self.parser.dialect.hides_spent_budget:
            reply.finish_reason = "length"
        generated = "\n".join(filter(None, (reply.reasoning, reply.content, reply.tool_text)))
        record.marks = context.canaries.scan(
            f"{generated}\n{reply.error}", record, self._planted, self._history.tickets
        )
        # An error body that quotes our prompt may hold our codes, but only generated text proves that it was read.
        lowered = generated.lower()
        record.own_code = self._planted["ticket"] in lowered
        record.needle_found = "needle" in self._planted and self._planted["needle"] in lowered
        opens = self._manifest.opens_in_reasoning
        thought, answer = _apart(reply.content, opens_in_reasoning=opens)
        record.answer_chars = len(answer.strip()) + len(reply.tool_text)
        record.reasoning_chars = len(reply.reasoning.strip()) + len(thought.strip())
        choices = reply.choices if record.choices else []
        for text in choices or [generated]:  # choices may well be alike
            record.degenerate |= is_degenerate(text) and is_degenerate(context.corpus_mask.without(text))
        record.status = reply.status
        record.refusal = reply.refusal
        record.refused_by = reply.refused_by
        record.retry_after_s = reply.retry_after_s
        self._note_times(reply)
        record.server_prompt_tokens = reply.prompt_tokens
        record.server_cached_tokens = reply.cached_tokens
        record.server_output_tokens = reply.completion_tokens
        record.server_reasoning_tokens = record.output_tokens if reply.spent_unseen else reply.reasoning_tokens
        record.finish_reason = safe(reply.finish_reason, MAX_NAME_CHARS)
        record.server_request_id = safe(reply.server_request_id, MAX_NAME_CHARS)
        record.server_model = safe(reply.model, MAX_NAME_CHARS)
        record.replica = context.bounded(safe(reply.replica, MAX_NAME_CHARS))
        if record.pin and record.pin in context.clients:
            record.replica = record.pin
        record.replayed, self.reply_id = reply.replayed or None, reply.server_request_id
        if record.trial is not None and len(generated) >= DIGESTED_CHARS:
            digest = hashlib.blake2b(generated[:DIGESTED_CHARS].encode(), key=context.manifest.nonce.encode())
            record.answer_digest = int.from_bytes(digest.digest()[:7])
        record.answer = safe(generated, MAX_ANSWER_CHARS)
        record.error = safe(reply.error, MAX_ERROR_CHARS)
        if context.checks_with_facts:
            record.facts = facts_of(reply, context.checks_with_facts)
        if not record.answer_chars or reply.finish_reason in (None, "content_filter") or reply.refusal:
            return
        if record.ask in CALLS:
            self._grade_calls(reply, answer)
        elif answer.strip() and reply.finish_reason != "tool_calls":
            for text in [_apart(each, opens_in_reasoning=opens)[1] for each in choices] or [answer]:
                self._grade(text)
                if record.damage:
                    break
        if record.session is not None and is_sound(record):
            self.answer = self._to_send_back(reply, answer)

    def _note_times(self, reply: Reply) -> None:
        record = self.record
        # A slow handshake must not pass for prefill.
        record.first_token_s, record.first_answer_s, record.last_token_s = (
            None if at_s is None else max(_SOONEST_S, at_s - record.connect_s)
            for at_s in (reply.first_token_s, reply.first_answer_s, reply.last_token_s)
        )
        if record.stream and (gaps := reply.gaps):
            record.gap_steps, record.gap_counts = list(gaps.by_step), list(gaps.by_step.values())
            record.longest_gap_s, record.longest_gap_unseen_s = gaps.longest_s, gaps.unseen_s

    def _to_send_back(self, reply: Reply, content: str) -> Answer | None:
        """Returns nothing if any call that it made is not one that was asked for, whole."""
        calls = [load_object(call.arguments.encode(errors="replace")) or {} for call in reply.calls]
        is_as_asked = len(calls) == CALLS.get(self.record.ask, 0) and all(calls)
        return Answer(content, calls) if is_as_asked else None

    def _expected_lines(self) -> tuple[list[Line], list[Document]]:
        documents = self._context.bodies.prompts.documents(self.record, self._planted["code"], self._history)
        return [line_of(documents, at) for at in asked_lines(self.record)], documents

    def _grade_calls(self, reply: Reply, content: str) -> None:
        record, context = self.record, self._context
        expected, count = self._expected_lines()[0], CALLS[record.ask]
        # The count comes first: a server may say `tool_calls` of a call that was cut, or `length` of one that it cut.
        counted = reply.completion_tokens
        was_cut = counted >= record.output_tokens - 1 if counted else reply.finish_reason == "length"
        calls = reply.calls[:count] if record.tenant in context.padded_tenants else reply.calls
        made = [(call.name, call.arguments) for call in calls]
        right, record.damage = grade_calls(made, content, self._planted["ticket"], expected, count, was_cut=was_cut)
        if right or record.damage:
            verified = round(right * (len(expected) / count + CODE_LINES) * line_tokens(self._manifest.costs, record))
            record.verified_tokens = min(verified, counted or record.output_tokens)

    def _grade(self, answer: str) -> None:
        """Notes how much of a finished answer is what was expected, and what first went wrong."""
        record, context, lines = self.record, self._context, 0.0
        if record.lines:
            expected, documents = self._expected_lines()
            codes = [self._planted["ticket"], *self._planted.values(), documents[0].name, context.manifest.nonce]
            codes += map(context.canaries.ticket_of, self._history.tickets[-1:])
            was_cut = record.finish_reason == "length" or (record.server_output_tokens or 0) >= record.output_tokens
            was_cut |= bool(record.stop or record.choices)  # one reason and one count stand for all the choices
            was_cut, answer = was_cut or len(answer) > MAX_ANSWER_CHARS, answer[:MAX_ANSWER_CHARS]
            padded = bool(record.padding) or record.tenant in context.padded_tenants
            lines, record.damage, wrong_at = grade(answer, expected, documents, codes, was_cut=was_cut, padded=padded)
            if lines >= len(expected) and wrong_at and not is_salad(context.corpus_mask.without(answer[wrong_at:])):
                record.damage = wrong_at = None  # it copied on into a passage, which may look like anything
            if wrong_at is not None:
                record.wrong_at = wrong_at + max(0, (record.answer or "").rfind(answer[:wrong_at] or answer))
            elif not lines:  # its budget ended in a preface, so it was neither right nor wrong
                return
        lines_and_codes = lines + CODE_LINES * (record.own_code + record.needle_found)
        verified = round(lines_and_codes * line_tokens(self._manifest.costs, record))
        record.verified_tokens = min(verified, record.server_output_tokens or record.output_tokens)
        # With no ticket to give, a line that was copied rightly is the proof.
        record.own_code |= record.ask == "repeat" and lines >= 1
