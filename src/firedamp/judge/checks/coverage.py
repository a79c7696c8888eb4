"""What a run is evidence of: the evidence that it was asked for and lacks, and what it never set out to cover."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator

from firedamp.judge import floor
from firedamp.judge.check import Check, NotCovered, Result, Run, register_check
from firedamp.judge.checks.unproven import Unproven
from firedamp.judge.columns import DROPPED, GATEWAY_CAUSES, NEVER_HEARD
from firedamp.judge.missing import MORE_CPU, Missing
from firedamp.judge.stats.buckets import band_name, value_of
from firedamp.judge.totals import OUT_OF_ROOM, TRAILING_FAILURES, Cell, Totals
from firedamp.record.manifest import Manifest
from firedamp.traffic.tasks import TRIED_TOKENS

_MOST_GAPS_SHOWN = 10
_READ_THE_ANSWERS = "Read them, in the column `answer`, and ask for 32 output tokens or more."
_READ_THE_ERRORS = "The column `error` has what came back; look those requests up in the target's logs."
_ADVICE = {
    "unproven": _READ_THE_ANSWERS,
    OUT_OF_ROOM: "Limit reasoning through `body` in the target's file.",
    "fallback": "Switch the gateway's fallback off for the test's keys.",
    "overload": "Lower the load, or add capacity.",
    "rate_limit": "Lower the load, or lift the rate limit or budget for the test's keys.",
    "length": "Send shorter prompts; `firedamp check` finds the real limit.",
    "content_filter": "Switch the content filter off for the test's keys.",
    "credentials": "Check the keys.",
    "cancelled": "Let the run go on for longer.",
    "unsent": MORE_CPU,
    "lost": MORE_CPU,
}


def _real_limit_step(cells: Counter[Cell]) -> float:
    """The real limit may be under the stated one: beyond the longest useful prompt, where length refusals take over."""
    longest_useful = max((cell.step for cell in cells if cell.outcome == "useful"), default=0)
    beyond = [cell for cell in cells if cell.step >= longest_useful and cell.calm and cell.outcome not in NEVER_HEARD]
    limit, refused, others = math.inf, 0, 0
    for step, group in itertools.groupby(sorted(beyond, key=lambda cell: -cell.step), key=lambda cell: cell.step):
        counts = [(cell.cause == "length", cells[cell]) for cell in group]
        here = sum(count for for_length, count in counts if for_length)
        refused, others = refused + here, others + sum(count for _, count in counts) - here
        if here and refused >= others:
            limit = step
    return limit


def _gaps(manifest: Manifest) -> Iterator[str]:
    for gap in manifest.gaps[:_MOST_GAPS_SHOWN]:
        span = f"{gap.seconds:,.1f} s from {gap.began_at:%Y-%m-%d %H:%M:%S} UTC"
        yield {
            "run": f"a gap of {span} (the run was stopped {gap.at_s:,.0f} s in, and resumed)",
            "driver": f"the share of driver {gap.worker} for {span} (it was lost, and replaced)",
            "collector": f"live findings for {span} (the collector was lost, and came back with every row)",
        }[gap.part]
    if more := manifest.gaps[_MOST_GAPS_SHOWN:]:
        yield f"{len(more):,} more such gaps, of {sum(gap.seconds for gap in more):,.0f} s in all"
    if manifest.held_back_s >= 1:
        yield f"the full concurrency for {manifest.held_back_s:,.0f} s (the tester waited for its collector)"


class Coverage:
    def __init__(self, totals: Totals, manifest: Manifest) -> None:
        self._totals = totals
        self._manifest = manifest
        self._workload = {cell: count for cell, count in totals.cells.items() if cell.role == "workload"}
        self._refused_from = _real_limit_step(totals.cells)

    def _count(self, wanted: Callable[[Cell], bool]) -> int:
        return sum(count for cell, count in self._workload.items() if wanted(cell))

    def _servable(self, cell: Cell) -> bool:
        """Within the engine's real limit. By answering a prompt, an engine claims that it is."""
        fits = cell.within_limit and cell.step < self._refused_from
        ours = cell.outcome in NEVER_HEARD or cell.cause == OUT_OF_ROOM
        return (fits or (cell.answered and not cell.over_limit)) and not ours

    def _calm_bands(self) -> Iterator[tuple[int, int, int]]:
        """For each band within the real limit: its number, its calm requests, and how many of those were useful."""
        asked: Counter[int] = Counter()
        useful: Counter[int] = Counter()
        for cell, count in self._workload.items():
            if self._servable(cell):
                asked[cell.band] += count * cell.calm
                useful[cell.band] += count * (cell.calm and cell.outcome == "useful")
        for band in sorted(asked):
            yield band, asked[band], useful[band]

    def _too_few_useful(self, words: str, among: Callable[[Cell], bool]) -> Missing:
        """Names what became of most of the other requests."""
        fates: Counter[str] = Counter()
        for cell, count in self._totals.cells.items():
            if cell.outcome != "useful" and among(cell):
                is_blank = cell.outcome == "unproven" and not cell.answered
                fates[cell.cause or ("no answer" if is_blank else cell.outcome)] += count
        fate = max(sorted(fates), key=fates.__getitem__, default=None)
        if fate is None:
            return Missing(f"{words}.", "Let the run go on for longer.")
        return Missing(f"{words} (mostly {fate.replace('_', ' ')}).", _ADVICE.get(fate, _READ_THE_ERRORS))

    def missing_evidence(self, unproven: Unproven) -> Iterator[Missing]:
        manifest = self._manifest
        if manifest.stopped or not manifest.ended_at:
            again = (
                "run it again"
                if manifest.command == "other"
                else f"carry on with `firedamp {manifest.command} --resume`"
            )
            cause = f"The run was cut short: {manifest.stopped or 'it never ended'}."
            yield Missing(cause, f"Once that is mended, {again}.")

        if not unproven.hides_all_else(manifest):
            yield from self._not_useful()
            for name, each in manifest.by_model().items():
                if each.floor == "calibrated" and not floor.succeeded(each.calibration):
                    whose = f" of {name}" if name else ""
                    yield Missing(
                        f"The floor{whose} is not calibrated: prompts of two lengths must return their own code.",
                        "See what became of the rows whose role is calibration, or give --no-floor.",
                    )
        yield from self._kept_from_engine()
        dropped, total = self._count(lambda cell: cell.outcome in DROPPED), self._count(lambda _: True)
        if (resent := self._totals.sums["resent"]) > manifest.workers + total / 100:
            cause = f"{resent:,} of {total:,} requests were sent again, since their kept connections closed at once."
            yield Missing(cause, "The target may have dropped them: look in its logs, or give --new-connections.")
        if dropped > total / 100:
            cause = f"{dropped:,} of {total:,} requests were unsent or lost, which is the tester's doing."
            yield Missing(cause, "The column `error` says why: mend that, such as the limit on open files (ulimit -n).")

    def _not_useful(self) -> Iterator[Missing]:
        totals = self._totals
        owed = self._count(lambda cell: self._servable(cell) or (cell.within_limit and cell.outcome not in NEVER_HEARD))

        def calm(cell: Cell) -> bool:
            return cell.role == "workload" and cell.calm and self._servable(cell)

        if not totals.outcomes["useful"]:
            yield self._too_few_useful("No request was useful", lambda _: True)
        elif not self._workload and not (self._manifest.audit and self._manifest.stopped):
            # The rows of a run that was cut short may not all have been written.
            fate = "was sent" if self._manifest.ended_at and not self._manifest.stopped else "is on record"
            yield Missing(f"No request of the workload {fate}.", "Let it run for longer, or at a higher rate.")
        elif owed and not self._count(lambda cell: cell.outcome == "useful"):
            words = f"None of the workload's {owed:,} requests was useful"
            yield self._too_few_useful(words, lambda cell: cell.role == "workload")
        else:
            for band, asked, useful in self._calm_bands():
                if (asked >= 10 and useful < asked / 2) or (asked >= 3 and not useful):
                    words = f"Only {useful:,} of {asked:,} calm requests of {band_name(band)} tokens were useful"
                    yield self._too_few_useful(words, lambda cell: calm(cell) and cell.band == band)  # noqa: B023
            for (tenant, was_useful), asked in sorted(totals.tenants.items()):
                if not was_useful and asked >= 10 and not totals.tenants[tenant, True]:
                    yield self._too_few_useful(f"None of the {asked:,} calm requests of {tenant} was useful", calm)
            failures_s, last_s = totals.last_failures_s, totals.highest.get("last_answered_s", 0.0)
            if len(failures_s) == TRAILING_FAILURES and failures_s[0] > last_s:
                yield Missing(f"The target answered nothing after {last_s:.0f} s of the run.", _READ_THE_ERRORS)

    def _kept_from_engine(self) -> Iterator[Missing]:
        """A body cap always keeps a length out. The others may strike by chance, so must fill a band or the top."""
        heard = [cell for cell in self._workload if cell.outcome not in NEVER_HEARD]
        reached = [cell for cell in heard if cell.cause not in GATEWAY_CAUSES]
        bands = {(cell.band, cell.within_limit) for cell in reached}
        longest = max((cell.step for cell in reached), default=0)
        for cause, name in GATEWAY_CAUSES.items():
            kept = [cell for cell in heard if cell.cause == cause and (cell.calm or cause in ("body_size", "fallback"))]
            beyond = [cell for cell in kept if cell.step > longest]
            if cause != "body_size":
                decisive = cause == "fallback" or sum(self._workload[cell] for cell in beyond) >= 3
                kept = [cell for cell in kept if (cell.band, cell.within_limit) not in bands] + beyond * decisive
            if kept:
                tokens = round(value_of(min(cell.step for cell in kept)))
                yield Missing(
                    f"A gateway's {name} kept prompts of about {tokens:,} tokens from the engine.",
                    "Lift that for the test's keys, or test the engine's own URL.",
                )

    def not_covered(self) -> Iterator[str]:
        manifest, limits = self._manifest, self._manifest.target.limits
        if manifest.load_only:
            yield "whether any answer was right, or any prompt read (--load-only)"
        longest = round(self._totals.highest.get("useful_prompt_tokens", 0))
        if longest and not manifest.audit and longest < 0.98 * (limits.context_tokens or math.inf):
            context = f"the context is {limits.context_tokens:,}" if limits.context_tokens else "context unknown"
            yield f"answers to prompts over {longest:,} tokens ({context})"
        verified, written = (self._totals.highest.get(name, 0) for name in ("verified_tokens", "checked_output_tokens"))
        if written > 1.5 * verified + TRIED_TOKENS:
            yield f"output after an answer's first {verified:,.0f} tokens (no prompt had more lines to ask for)"
        if not any(cell.cause == "length" or (cell.over_limit and cell.answered) for cell in self._totals.cells):
            silent = any(cell.over_limit for cell in self._totals.cells)
            yield "prompts beyond the limits" + " (none was refused for its length)" * silent
        if thin := [band_name(band) for band, asked, useful in self._calm_bands() if asked < 3 and not useful]:
            yield f"calm prompts of {', '.join(thin)} tokens (too few, none useful)"
        if not limits.pool_tokens and not manifest.audit:
            yield "the KV pool's limit (size unknown)"
        if any(miscount.of == "prompt" for miscount in manifest.miscounts):
            yield "exact prompt lengths, and truncation that `usage` would show (its counts disagree)"
        if manifest.floor == "off":
            yield "the latency floor (switched off)"
        elif self._workload and not any(
            cell.floored for cell in self._totals.cells if cell.role in ("workload", "audit")
        ):
            yield "the latency floor (prefill doesn't clearly outweigh overhead)"
        if manifest.paced_by == "locust":
            yield "the scenario's pace (Locust's users set it)"
            reached = self._totals.phases.spans_s
            if unreached := [phase.name for phase in manifest.scenario.phases if phase.name not in reached]:
                yield f"the phase(s) {', '.join(unreached)} (the session ended first)"
        if manifest.models:
            yield f"audits and faults' own traffic on {', '.join(manifest.models)} (they go to {manifest.target.model})"
        yield from _gaps(manifest)
        if not manifest.plan:
            yield "faults"
        if len(manifest.scenario.tenants) == 1:
            yield "leaks between tenants (there was one)"


@register_check
class CoverageCheck(Check):
    name = "coverage"
    order = 0

    def result(self, run: Run) -> Result:
        coverage = Coverage(run.totals, run.manifest)
        yield from coverage.missing_evidence(run.check(Unproven))
        yield from map(NotCovered, coverage.not_covered())
