"""Rows as NumPy columns, with the few derived ones that several checks share."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from numpy.typing import NDArray

from firedamp.record.manifest import CALLS, Manifest
from firedamp.spec.units import MAX_TOKENS

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

SUBSTANTIAL_CHARS = 32  # enough text for a leaked mark to show in
SHEDDING = ("overload", "rate_limit", "gateway_timeout")
DROPPED = ("unsent", "lost")  # outcomes that are the tester's failure
NEVER_HEARD = (*DROPPED, "cancelled")
# What keeps a prompt from the engine, and its name in messages.
GATEWAY_CAUSES = {
    "body_size": "body cap",
    "rate_limit": "rate limit",
    "content_filter": "content filter",
    "gateway_timeout": "timeout",
    "fallback": "fallback to another model",
}
_PROMPT_COUNTS = ("server_prompt_tokens", "server_cached_tokens")
_OUTPUT_COUNTS = ("server_output_tokens", "server_reasoning_tokens")
_MOST_TO_ESTIMATE, _MOST_TO_LEARNT = 8, 1.05  # how far a true count of a prompt can be above ours
_SPARE_PROMPT_TOKENS, _SPARE_OUTPUT_TOKENS = 96, 8
PARTS_ERROR_SHARE = 0.1  # their costs are learnt from one probe each, and the errors add up
_TICKET_CHARS, NEEDLE_CHARS = 128, 224  # an answer so long has had its chance to give these codes
_REPLICA_SUFFIX = re.compile(r"[-_:/@#]((replica|worker|node|pod|instance|deployment)[-_]?)?\d+$")
_FAIR_SHARE_OF_DEADLINE = 0.9
_DISTURBING_S = 0.25
_BEHIND_S, _TARGETS_SHARE = 0.1, 0.9


def _of_its_model(mask: Callable[["Columns"], Mask]) -> Callable[["Columns"], Mask]:
    return wraps(mask)(lambda rows: rows.by_model(mask))


class Columns:
    def __init__(self, rows: pa.Table, manifest: Manifest) -> None:
        self.rows = rows
        self.manifest = manifest
        self.nothing: Mask = np.zeros(len(rows), bool)
        self._known: dict[tuple[str, ...], NDArray[Any]] = {}

    def _once(self, key: tuple[str, ...], column: Callable[[], pa.ChunkedArray]) -> NDArray[Any]:
        """Many checks ask for the same, and a copy is far cheaper than Arrow's conversion."""
        if key not in self._known:
            self._known[key] = np.asarray(column().to_numpy())
        return self._known[key].copy()

    def __getitem__(self, name: str) -> NDArray[Any]:
        """A missing number is NaN, with which every comparison is false. So is a count that can't be trusted."""
        if name not in _PROMPT_COUNTS and name not in _OUTPUT_COUNTS:
            return self._stated(name)
        disputed = any(name == f"server_{miscount.of}_tokens" for miscount in self.manifest.miscounts)
        miscounted = self.prompt_miscounted if name in _PROMPT_COUNTS else self.output_miscounted
        return np.where(miscounted | disputed, np.nan, self._stated(name))

    def _stated(self, name: str) -> NDArray[Any]:
        return self._once(("values", name), lambda: self.rows[name])

    def has(self, name: str) -> Mask:
        if name in _PROMPT_COUNTS or name in _OUTPUT_COUNTS:
            return np.asarray(~np.isnan(self[name]))
        return self._once(("has", name), lambda: pc.is_valid(self.rows[name]))

    def among(self, name: str, *values: str) -> Mask:
        return self._once(("among", name, *values), lambda: pc.is_in(self.rows[name], pa.array(values, pa.string())))

    def items(self, name: str) -> tuple[NDArray[np.int64], pa.Array]:
        """The items of a list column, and the row that each is in."""
        column = self.rows[name]
        lists = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # which always copies
        return pc.list_parent_indices(lists).to_numpy(), pc.list_flatten(lists)

    def rows_with(self, name: str, value: str) -> Mask:
        owners, items = self.items(name)
        return self.at(owners[pc.equal(items, value).to_numpy(zero_copy_only=False)])

    def fact(self, name: str) -> Floats:
        """Returns the fact that the check of this name took from each reply. It is NaN where there is none."""
        owners, facts = self.items("facts")
        values, own = (
            np.full(len(self.rows), np.nan),
            pc.equal(facts.field("name"), name).to_numpy(zero_copy_only=False),
        )
        values[owners[own]] = facts.field("value").to_numpy(zero_copy_only=False)[own]
        return values

    def fact_errors(self) -> set[tuple[str, str]]:
        """Returns the name of each check whose fact raised an exception, with the exception's type."""
        if self.rows["facts"].null_count == len(self.rows):
            return set()
        facts = self.items("facts")[1]
        return {(fact["name"], fact["error"]) for fact in facts.filter(facts.field("error").is_valid()).to_pylist()}

    def only(self, wanted: Mask | None) -> "Columns":
        """Returns these rows alone, or all of them for None."""
        return self if wanted is None or wanted.all() else Columns(self.rows.filter(wanted), self.manifest)

    def to_model(self, name: str | None) -> Mask:
        return self.among("model", name) if name else ~self.has("model")

    @cached_property
    def model_names(self) -> pa.Array:
        """Words that name each row's model in a message. No tenant can have such a name."""
        names = pc.fill_null(self.rows["model"].cast(pa.string()), self.manifest.target.model or "")
        return pc.binary_join_element_wise("the model", names, " ")

    @property
    def of_each_model(self) -> list[tuple[str | None, Mask, "Columns"]]:
        """The rows of each model that has any, with a manifest that has that model's limits, costs and floor."""
        return self._split if self.manifest.models else [(None, ~self.nothing, self)]

    @cached_property
    def _split(self) -> list[tuple[str | None, Mask, "Columns"]]:
        masks = {name: self.to_model(name) for name in pc.unique(self.rows["model"]).to_pylist()}
        return [
            (name, mask, Columns(self.rows.filter(mask), replace(self.manifest.of_model(name), models={})))
            for name, mask in masks.items()
        ]

    def by_model(self, values: Callable[["Columns"], NDArray[Any]]) -> NDArray[Any]:
        """Works out a value for each row, by what is known of its own model."""
        if not (self.manifest.models and len(self.rows)):
            return values(self)
        parts = [(np.flatnonzero(mask), values(rows)) for _, mask, rows in self.of_each_model]
        positions, found = (np.concatenate(each) for each in zip(*parts, strict=True))
        return np.asarray(found[np.argsort(positions)])

    def failed(self, kind: str) -> Mask:
        """Judged rows with this finding, as more than a warning."""
        return self.rows_with("findings", kind) & ~self.rows_with("warnings", kind)

    def findings(self) -> Iterator[tuple[str, str, Mask]]:
        """For each kind that was found, and each severity: its rows, which may be none."""
        for kind in pc.unique(self.items("findings")[1]).to_pylist():
            yield kind, "fail", self.failed(kind)
            yield kind, "warn", self.rows_with("warnings", kind)

    def request_ids(self, wanted: Mask, most: int) -> list[str]:
        return list(self.rows["request_id"].take(np.flatnonzero(wanted)[:most]).to_pylist())

    def at(self, positions: NDArray[np.int64]) -> Mask:
        mask = self.nothing.copy()
        mask[positions] = True
        return mask

    @cached_property
    def answered(self) -> Mask:
        """The target generated something, whatever came of it later."""
        return (self["answer_chars"] > 0) | (self["reasoning_chars"] > 0)

    @cached_property
    @_of_its_model
    def prompt_miscounted(self) -> Mask:
        """The server counted far more than the prompt can hold. A count that is too low may show truncation."""
        costs = self.manifest.costs
        factor = _MOST_TO_ESTIMATE if costs.estimated else _MOST_TO_LEARNT + costs.error_share
        counted = np.fmax(*map(self._stated, _PROMPT_COUNTS))
        most = factor * self["prompt_tokens"] + PARTS_ERROR_SHARE * (self["prompt_tokens"] - self["new_tokens"])
        return np.asarray((counted > most + _SPARE_PROMPT_TOKENS) & ~self.fallback & ~self.has("trial"))

    @cached_property
    @_of_its_model
    def output_miscounted(self) -> Mask:
        """The server counted more than the budget and the text can hold, or more reasoning than any context."""
        output, reasoning = map(self._stated, _OUTPUT_COUNTS)
        most = np.maximum(self["output_tokens"], self["answer_chars"]) + _SPARE_OUTPUT_TOKENS
        # Some services let reasoning run on outside the budget.
        beyond = output - np.fmax(reasoning, self["reasoning_chars"]) > most
        absurd = np.fmax(output, reasoning) > (self.manifest.target.context_tokens or MAX_TOKENS) + most
        return np.asarray(((beyond & self.has("finish_reason")) | absurd) & ~self.has("trial"))

    @cached_property
    def substantial(self) -> Mask:
        """Proven answers with text enough to show a leak. One that is unproven may be a stranger's unmarked text."""
        is_long = self["answer_chars"] + self["reasoning_chars"] >= SUBSTANTIAL_CHARS
        return np.asarray(self.among("outcome", "useful") & is_long & (not self.manifest.load_only))

    @cached_property
    def reasoned(self) -> Mask:
        return np.asarray((self["reasoning_chars"] > 0) | (self["server_reasoning_tokens"] > 0))

    @cached_property
    @_of_its_model
    def out_of_room(self) -> Mask:
        """Reasoning used up the output budget before the answer could give its codes, which is our doing."""
        chars, counted, budget = self["answer_chars"], self["server_output_tokens"], self["output_tokens"]
        hidden = self.manifest.hides_reasoning & ~(counted < budget / 2)
        lacks_needle = self.has("needle_block") & ~self["needle_found"] & (chars < NEEDLE_CHARS)
        cut_off = (chars == 0) | (~self["own_code"] & (chars < _TICKET_CHARS)) | lacks_needle
        sound = ~self["degenerate"] & ~self.has("refusal")
        return np.asarray(self.full_length & (self.reasoned | hidden) & cut_off & sound)

    @cached_property
    def rejected(self) -> Mask:
        """A 4xx that names no cause known to us, to a request whose form and key the target is known to take."""
        redirected = (self["status"] >= 300) & (self["status"] < 400)
        return self.among("refusal", "request", "credentials") & ~redirected & self._is_plain

    @cached_property
    @_of_its_model
    def refused_for_length(self) -> Mask:
        """By the error's wording, or else because such errors came only above a length."""
        worded, inferred = self.among("refusal", "length"), self.manifest.inferred
        if not (inferred and inferred.refuses_longer):
            return worded
        longer = self["prompt_tokens"] > inferred.longest_prompt_tokens
        longer |= self["prompt_tokens"] + self["output_tokens"] > inferred.longest_total_tokens
        # The same refusal, inside a stream, may come with no code at all.
        in_stream = self.among("refusal", "server") & (self["status"] == 200) & ~self.answered
        return np.asarray(worded | ((self.rejected | in_stream) & longer & ~self.key_expired))

    @cached_property
    def cause(self) -> pa.ChunkedArray:
        """Why each request had no answer from the model that was asked: a refusal's cause, `fallback`, or null."""
        refusal = pc.if_else(pa.array(self.refused_for_length), "length", self.rows["refusal"])
        return pc.if_else(pa.array(self.fallback), "fallback", refusal)

    @cached_property
    @_of_its_model
    def key_expired(self) -> Mask:
        """Refusals of a key that the target never took again."""
        expired = self.nothing.copy()
        for tenant, after_s in self.manifest.inferred.keys_refused_after_s.items() if self.manifest.inferred else ():
            expired |= self.among("tenant", tenant) & (self["sent_s"] > after_s)
        return expired & self.among("refusal", "credentials")

    @cached_property
    def tries_endpoint(self) -> Mask:
        """Sent to another API without knowing that the target serves it: by a first probe, or by a reuse audit."""
        return self.has("endpoint") & (self.among("role", "probe") | self.has("arm")) & ~self.has("episode")

    def on(self, endpoint: str | None) -> Mask:
        return self.among("endpoint", endpoint) if endpoint else ~self.has("endpoint")

    @cached_property
    def _is_plain(self) -> Mask:
        """Not a trial of another field, endpoint or key, or of no salt, which a sound target may turn down."""
        trial = self.among("role", "probe") | self.tries_endpoint | (self.has("arm") & ~self.has("group"))
        return self.among("credential", "own") & ~trial & ~self.has("trial")

    @cached_property
    def may_go_unserved(self) -> Mask:
        """A trial's costly requests, those that wait behind them, and its readings of a stored response."""
        is_odd = self.among("arm", "flood") | self.among("sent_by", "noisy-neighbour") | self.among("variant", "read")
        return self.has("trial") & is_odd

    @cached_property
    def owed(self) -> Mask:
        """Judged rows that a sound target would have served: calm, within its limits, and no part of a fault."""
        return self.heard & self.calm & self._is_plain & (self.ordinary | ~self.among("role", "fault"))

    @cached_property
    def heard(self) -> Mask:
        """Judged rows within the limits, whose outcome was the target's doing."""
        ours = self.out_of_room & self.among("outcome", "unproven")
        return ~self.among("outcome", *NEVER_HEARD) & self.within_limit & ~ours

    @cached_property
    def felt_s(self) -> dict[str, Floats]:
        """Times as a user feels them: from when the first attempt was due. An unstreamed answer has only its total."""
        return self._times_s(self["late_s"] + self["waited_s"], 0.0, 0.0, 0.0)

    @cached_property
    def reported_s(self) -> dict[str, Floats]:
        """The times that figures are made of. One that the tester may have made much longer is left out."""
        if not (was_behind := self.own_delay_s > _BEHIND_S).any():
            return self.felt_s
        return {
            name: np.where(was_behind & (self.least_s[name] < _TARGETS_SHARE * times_s), np.nan, times_s)
            for name, times_s in self.felt_s.items()
        }

    @cached_property
    def least_s(self) -> dict[str, Floats]:
        """The same times, less all that the tester may have added. If we were behind, that is a retry's wait too."""
        waited_s = np.where(self.own_delay_s > _DISTURBING_S, 0.0, self["waited_s"])
        return self._times_s(waited_s, -self["first_token_stalled_s"], -self["stalled_s"], -self["stalled_s"])

    @cached_property
    def most_s(self) -> dict[str, Floats]:
        """And at their longest. A first token that was read late makes the others seem closer together."""
        times_s = self._times_s(self["late_s"] + self["waited_s"], 0.0, self["first_token_stalled_s"], 0.0)
        return times_s | {"longest_gap": self["longest_gap_s"] + self["longest_gap_unseen_s"]}

    def _times_s(
        self,
        before_s: Floats,
        to_first_s: Floats | float,
        to_stream_s: Floats | float,
        to_total_s: Floats | float,
    ) -> dict[str, Floats]:
        """With so much added to each."""
        streamed = np.where(self["stream"], 1.0, np.nan)
        unseen_tokens = np.nan_to_num(self["server_reasoning_tokens"]) * (self["reasoning_chars"] == 0)
        gaps = self["server_output_tokens"] - unseen_tokens - 1
        gaps = np.where(gaps > 0, gaps, np.nan)
        first_s, answer_s = self["first_token_s"], self["first_answer_s"]
        to_answer_s = np.where(answer_s == first_s, to_first_s, to_total_s)
        return {
            "first_token": (before_s + self["connect_s"] + first_s + to_first_s) * streamed,
            "first_answer": (before_s + self["connect_s"] + answer_s + to_answer_s) * streamed,
            "between_tokens": (self["last_token_s"] - self["first_token_s"] + to_stream_s) / gaps * streamed,
            "longest_gap": self["longest_gap_s"],
            "total": before_s + self["total_s"] + to_total_s,
        }

    @cached_property
    def own_delay_s(self) -> Floats:
        """The most that the tester added to any of a request's times."""
        return np.asarray(self["late_s"] + np.maximum(self["stalled_s"], self["first_token_stalled_s"]))

    @cached_property
    def given_up_early(self) -> Mask:
        """It reached its deadline, but the tester may have used up part of that, before the send or after."""
        cramped = self["total_s"] - self["stalled_s"] < _FAIR_SHARE_OF_DEADLINE * self["deadline_s"]
        return np.asarray(self.among("ending", "deadline") & cramped)

    @cached_property
    def maybe_our_failure(self) -> Mask:
        """A tester that is behind sends in bunches and leaves uploads hanging, which a sound target may turn away."""
        turned_away = self.among("refusal", *SHEDDING, "transport") & (self.own_delay_s > _DISTURBING_S)
        return turned_away | self.given_up_early

    @cached_property
    def searching(self) -> Mask:
        """The probes with which `check` looks for the edge."""
        return (
            self.among("role", "audit")
            & ~self.ordinary
            & ~self.has("arm")
            & self.among("credential", "own")
            & ~self.has("asked_in")
        )

    @cached_property
    def calm(self) -> Mask:
        return ~self.at(self.items("faults")[0])

    @cached_property
    def ordinary(self) -> Mask:
        """The scenario's own traffic, in overtime too."""
        return self.has("phase")

    @cached_property
    def measured(self) -> Mask:
        """The workload, without its warm-ups."""
        return self.among("role", "workload") & ~self.among("phase", *self.manifest.scenario.warm_ups)

    @cached_property
    def asks_for_calls(self) -> Mask:
        return self.among("ask", *CALLS)

    @cached_property
    def padded(self) -> Mask:
        return self.at(self.items("padding")[0])

    @cached_property
    def full_length(self) -> Mask:
        return self.among("finish_reason", "length") | (self["server_output_tokens"] >= self["output_tokens"])

    @cached_property
    @_of_its_model
    def fallback(self) -> Mask:
        """Answered by another model: under a new name, unless replicas have names of their own."""
        manifest = self.manifest
        fallbacks = manifest.inferred.fallback_models if manifest.inferred else []
        if len(manifest.served_models) != 1:
            return self.among("server_model", *fallbacks) & ~self.has("adapter")
        served = [name for endpoint in manifest.endpoints for name in manifest.api(endpoint).served_models]
        known = {_REPLICA_SUFFIX.sub("", name) for name in (*served, manifest.target.model or "", "")}
        names = pc.unique(self.rows["server_model"]).drop_null().to_pylist()
        others = [name for name in names if name not in known and _REPLICA_SUFFIX.sub("", name) not in known]
        return self.among("server_model", *others, *fallbacks) & ~self.has("adapter")

    @cached_property
    @_of_its_model
    def within_limit(self) -> Mask:
        return self["prompt_tokens"] <= (self.manifest.target.limits.tokens or np.inf)

    @cached_property
    @_of_its_model
    def over_limit(self) -> Mask:
        """Beyond a limit by more than our length error, or by the server's count as well as by ours."""
        costs = self.manifest.costs
        surely_tokens = self["prompt_tokens"] * (1 - costs.error_share) - costs.error_tokens
        limit = self.manifest.target.limits.tokens or np.inf
        return np.asarray((surely_tokens > limit) | (~self.within_limit & (self["server_prompt_tokens"] > limit)))
