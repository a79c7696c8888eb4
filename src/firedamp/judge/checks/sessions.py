"""The figures of agents' sessions: cache hits against what they allow, first tokens warm and cold, and their length."""

from collections import Counter, defaultdict
from typing import Self

import numpy as np

from firedamp.judge.check import Check, NotCovered, Result, Run, Section, register_check
from firedamp.judge.columns import Columns
from firedamp.judge.latency import is_warm
from firedamp.judge.missing import Missing
from firedamp.judge.stats.buckets import percentiles_of
from firedamp.record.manifest import Manifest
from firedamp.record.steps import step_of
from firedamp.record.summary import SessionFigures


@register_check
class Sessions(Check):
    name = "sessions"
    order = 37

    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()
        self._times: defaultdict[str, Counter[int]] = defaultdict(Counter)

    def merge(self, other: Self) -> None:
        self._sums.update(other._sums)
        for name, steps in other._times.items():
            self._times[name].update(steps)

    def update(self, rows: Columns) -> None:
        if not rows.manifest.scenario.sessions:
            return
        repeated = rows.among("asked_in", "own_answer") & rows.has("verified_tokens")
        turns = rows.measured & rows.has("session")
        firsts, useful = turns & (rows["attempt"] == 1), turns & rows.among("outcome", "useful")
        served = turns & rows.has("finish_reason") & ~rows.has("refusal")
        counted = served & rows.has("server_prompt_tokens")
        self._sums.update(
            repeated=int(repeated.sum()),
            repeated_cold=int((repeated & (rows["server_cached_tokens"] <= rows["asked_at"])).sum()),
            turns=int(firsts.sum()),
            begun=int((firsts & rows.among("session_step", "first", "part_way") & ~rows.has("subagent")).sum()),
            subagent_turns=int((firsts & rows.has("subagent")).sum()),
            compactions=int((firsts & rows.among("session_step", "compacted")).sum()),
            interruptions=int((turns & rows.among("manner", "interrupted") & rows.among("ending", "cancelled")).sum()),
            prompt_tokens=int(rows["prompt_tokens"][served].sum()),
            reusable_tokens=int(rows["reusable_tokens"][served].sum()),
            counted_tokens=int(rows["prompt_tokens"][counted].sum()),
            cached_tokens=int(np.nansum(rows["server_cached_tokens"][counted])),
            caches_counted=int((counted & rows.has("server_cached_tokens")).sum()),
        )
        warm, first_token_s = is_warm(rows), rows.reported_s["first_token"]
        for name, times_s in {
            "warm": first_token_s[useful & warm],
            "cold": first_token_s[useful & ~warm],
            "whole": (rows["session_s"] + rows["total_s"])[served],
        }.items():
            self._times[name].update(step_of(times_s[~np.isnan(times_s)]).tolist())

    def result(self, run: Run) -> Result:
        if not run.manifest.scenario.sessions:
            return
        if why := self._why_no_decoded_pages(run.manifest):
            yield NotCovered(f"cached pages that decode wrote ({why})")
        sums, whole = self._sums, self._times["whole"].total()
        if any(gap.part == "run" for gap in run.manifest.gaps):
            yield NotCovered("the rest of the sessions that were under way when the run was stopped")
            if whole < sums["begun"] / 2 and not any(phase.duration_s for phase in run.manifest.scenario.phases):
                cause = (
                    f"Only {whole:,} of {sums['begun']:,} sessions were played whole: a resumed run starts new ones."
                )
                yield Missing(cause, "Run it again.")
        figures = SessionFigures(
            turns=sums["turns"],
            subagent_turns=sums["subagent_turns"],
            compactions=sums["compactions"],
            interruptions=sums["interruptions"],
            cached_share=sums["cached_tokens"] / sums["counted_tokens"] if sums["caches_counted"] else None,
            allowed_cached_share=sums["reusable_tokens"] / sums["prompt_tokens"] if sums["prompt_tokens"] else None,
            warm_first_token_s=percentiles_of(self._times["warm"]),
            cold_first_token_s=percentiles_of(self._times["cold"]),
            whole_sessions=whole,
            session_s=percentiles_of(self._times["whole"]),
        )
        yield Section("sessions", figures)

    def _why_no_decoded_pages(self, manifest: Manifest) -> str | None:
        assert manifest.scenario.sessions
        repeated = self._sums["repeated"]
        reasons = {
            "the history held expected answers": manifest.scenario.sessions.history != "own",
            "the model was not seen to repeat its last answer": not manifest.repeats_last_answer,
            "no answer was asked for again": not repeated,
            "the target reused none": self._sums["repeated_cold"] == repeated,
        }
        return next((why for why, holds in reasons.items() if holds), None)
