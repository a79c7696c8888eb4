"""`corrupt_output`: answers that are known in advance went wrong, and the model is not the cause.

Models slip, so wrong answers fail a run only by contrast: where they are clearly commoner under some condition, or than
in a reference run. Damage that no model would do needs no contrast.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np

from firedamp.judge.check import Check, NotCovered, Result, Run, Section, register_check
from firedamp.judge.columns import Columns, Mask
from firedamp.judge.conditions import DECODED, UNKNOWN, bit_lengths, depths
from firedamp.judge.contrasts import IMPOSSIBLE, OUTPUT_POSITION, RIGHT, SLIP, Contrast, Contrasts, bar
from firedamp.judge.missing import Missing
from firedamp.judge.stats.breakdown import MAX_REQUESTS, Breakdown
from firedamp.judge.stats.buckets import band_of, counts
from firedamp.judge.stats.contrast import log_evidence, matched
from firedamp.record.manifest import AccuracyCell, Manifest
from firedamp.record.rows import IMPOSSIBLE_DAMAGE
from firedamp.record.summary import Finding, KnownAnswers
from firedamp.traffic.episodes import REPLAY
from firedamp.traffic.tasks import TRIED_TOKENS, longest_with

FALSE_ALARMS = 1e-3  # for a whole run
MOST_WRONG = 1 / 3
LEAST_IMPOSSIBLE, LEAST_IMPOSSIBLE_SHARE = 3, 1e-4
_HOTTEST = 1.0  # above this temperature, sampling makes salad by itself
_REFERENCE_MARGIN = 0.05
_NAMES_FROM, _SURELY_NAMES_FROM = 3.5, 7.0  # the separation that chance seldom gives any of the splits
_EXAMPLES = 20


def checked(rows: Columns) -> Mask:
    """Finds the finished answers to tasks, but for those whose wrongness another finding explains."""
    fair = rows.has("asked_in") & rows.has("verified_tokens") & rows.within_limit & ~rows.fallback
    fair &= ~rows.among("sent_by", REPLAY)  # it is replayed because it went wrong, and has controls of its own
    return fair & rows.among("outcome", "useful", "unproven") & ~rows.rows_with("findings", "false_success")


def graded(rows: Columns) -> Mask:
    """Finds those of them that are text. Tool calls have a check of their own."""
    return checked(rows) & ~rows.asks_for_calls


def _any_proven(contrasts: list[Contrast]) -> bool:
    return any(each.is_proven for each in contrasts)


@register_check
class CorruptOutput(Check):
    name = "corrupt_output"
    order = 35
    next_steps: ClassVar = {
        "corrupt_output": (
            "Compare expected and received in the report. Then switch off what the failures share, such as the prefix "
            "cache or chunked prefill, and run again."
        ),
    }

    def __init__(self) -> None:
        self._contrasts = Contrasts()
        self._damage: Counter[str | None] = Counter()
        self._grades: Counter[int] = Counter()
        self._cells: Counter[tuple[str, int, int, int, bool]] = Counter()  # task, band, depth, output size, if wrong
        self._early_slips = Breakdown()
        self._requests: dict[int, list[str]] = {IMPOSSIBLE: [], SLIP: []}

    def merge(self, other: Self) -> None:
        self._contrasts.merge(other._contrasts)
        self._damage.update(other._damage)
        self._grades.update(other._grades)
        self._cells.update(other._cells)
        self._early_slips.merge(other._early_slips)
        for grade, requests in other._requests.items():
            self._requests[grade] = (self._requests[grade] + requests)[:MAX_REQUESTS]

    def update(self, rows: Columns) -> None:
        # A simulator, or dummy weights, give nothing but salad. That is missing evidence, and no finding.
        impossible = rows.among("damage", *IMPOSSIBLE_DAMAGE) & (rows["temperature"] <= _HOTTEST)
        impossible &= rows.manifest.repeats_codes
        # The trials that chose the tasks went wrong whenever one was too hard.
        wanted = graded(rows) & (impossible | ~rows.among("role", "probe"))
        if not wanted.any():
            return
        rows, impossible = rows.only(wanted), impossible[wanted]
        wrong = rows.has("damage")
        grades = np.where(impossible, IMPOSSIBLE, np.where(wrong, SLIP, RIGHT))
        self._contrasts.count(rows, grades)
        self._damage.update({kind: n for (kind,), n in counts(rows.rows["damage"]).items()})
        self._grades.update(dict(enumerate(np.bincount(grades).tolist())))
        keys = rows.rows["ask"].filter(rows.calm), band_of(rows["prompt_tokens"]), depths(rows)
        columns = (each[rows.calm] for each in (*keys[1:], bit_lengths(rows["output_tokens"]), wrong))
        self._cells.update(counts(keys[0], *columns))
        self._early_slips.count(rows, ~rows.nothing, wrong & (rows["verified_tokens"] < TRIED_TOKENS))
        self._requests = {grade: rows.request_ids(grades == grade, MAX_REQUESTS) for grade in self._requests}

    def so_far(self, run: Run) -> list[Finding]:
        return [found for found in self.findings(run.manifest) if found.severity == "fail"]

    def findings(self, manifest: Manifest) -> list[Finding]:
        total, impossible = self._grades.total(), self._grades[IMPOSSIBLE]
        if not (wrong := total - self._grades[RIGHT]):
            return []
        ranked = self._ranked(manifest)
        proven, is_certain = _any_proven(ranked), self._is_beyond_chance(impossible)
        below_reference = self._below_reference(manifest)
        fails = bool(proven or is_certain or below_reference)
        if not (fails or impossible):
            return []
        kinds = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in self._damage.most_common() if kind)
        words = [f"{wrong:,} of {total:,} checked answers went wrong ({kinds})."]
        if impossible and not proven:
            few = "" if is_certain else ", but so few may be chance"
            words.append(f"No sound model does what {impossible:,} of them did{few}.")
        if cause := self._cause(manifest, ranked):
            words.append(f"{'They' if proven or not impossible else 'Those'} went wrong {cause}.")
        elif fails:
            words.append("No condition sets them apart.")
        words += [below_reference] if below_reference else []
        requests = (self._requests[IMPOSSIBLE] + self._requests[SLIP])[:MAX_REQUESTS]
        return [Finding(self.name, "fail" if fails else "warn", wrong, requests, " ".join(words))]

    def _ranked(self, manifest: Manifest, wrong_from: int = SLIP) -> list[Contrast]:
        return sorted(self._contrasts.all(manifest, FALSE_ALARMS, wrong_from), key=lambda each: -each.separation)

    def _is_beyond_chance(self, damaged: int) -> bool:
        return damaged >= max(LEAST_IMPOSSIBLE, LEAST_IMPOSSIBLE_SHARE * self._grades.total())

    @property
    def _may_be_garbage(self) -> bool:
        """Whether salad often began where a model that was forced on might have ended."""
        return self._is_beyond_chance(self._damage["garbage_after_line"])

    def cause(self, manifest: Manifest) -> Contrast | None:
        """Returns the contrast that best explains the wrong answers."""
        return self._cause(manifest, self._ranked(manifest))

    def _cause(self, manifest: Manifest, ranked: list[Contrast]) -> Contrast | None:
        if self._grades[IMPOSSIBLE] and not _any_proven(ranked):  # slips would blur the cause of rare garbage
            ranked = self._ranked(manifest, IMPOSSIBLE)
        # Output position counts each answer on both sides, so it would outrank a condition that explains more.
        others = [each for each in ranked if each.condition != OUTPUT_POSITION]
        ranked = others if _any_proven(others) else ranked
        return next((each for each in ranked if each.separation >= _NAMES_FROM), None)

    def is_unsettled(self, manifest: Manifest) -> bool:
        """Whether more answers might turn what has been seen into a finding, or say what its failures share."""
        ranked, impossible = self._ranked(manifest), self._grades[IMPOSSIBLE]
        if _any_proven(ranked):
            return False
        if impossible or self._may_be_garbage:
            cause = self._cause(manifest, ranked)
            return impossible < LEAST_IMPOSSIBLE or not (cause and cause.separation >= _SURELY_NAMES_FROM)
        return any(each.separation >= _NAMES_FROM and each.looks_beyond_margin for each in ranked)

    def _accuracy(self) -> list[AccuracyCell]:
        cells = []
        for task, band, depth, size in sorted({key[:-1] for key in self._cells}):
            right, wrong = (self._cells[task, band, depth, size, is_wrong] for is_wrong in (False, True))
            cells.append(AccuracyCell(task, band, None if depth == UNKNOWN else depth, size, right + wrong, wrong))  # type: ignore[arg-type]
        return cells

    def _beside_reference(self, manifest: Manifest) -> np.ndarray:
        """Returns the reference's right and wrong answers and then this run's, in each stratum that both have."""
        sides: list[dict[tuple[str, int, int], np.ndarray]] = [{}, {}]
        for side, cells in zip(
            sides, (manifest.reference.cells if manifest.reference else [], self._accuracy()), strict=True
        ):
            for cell in cells:
                key = cell.task, cell.band, cell.output_size
                side[key] = side.get(key, 0) + np.array([cell.answers - cell.wrong, cell.wrong])
        return np.array(
            [[side[key] for key in sorted(sides[0].keys() & sides[1].keys())] for side in sides], np.int64
        ).reshape(2, -1, 2)

    def _below_reference(self, manifest: Manifest) -> str | None:
        theirs, ours = table = self._beside_reference(manifest)
        if not (manifest.reference and (pooled := matched(theirs, ours))):
            return None
        if log_evidence(*pooled, _REFERENCE_MARGIN) < bar(FALSE_ALARMS, 1):
            return None
        there, here = (f"{wrong:,} of {right + wrong:,}" for right, wrong in table.sum(axis=1).tolist())
        return f"On like requests, {here} went wrong here, against {there} in the reference, {manifest.reference.name}."

    def result(self, run: Run) -> Result:
        manifest = run.manifest
        yield from (findings := self.findings(manifest))
        if manifest.reference and not self._beside_reference(manifest).size:
            cause = f"No answer here was to a task, length and output size that {manifest.reference.name} had."
            yield Missing(cause, "Give --reference a run of the same scenario.")
        if not any(found.severity == "fail" for found in findings):
            yield from itertools.islice(self._doubts(manifest), 1)
        yield from map(NotCovered, self._not_covered(manifest))
        if manifest.tasks:
            damage = {kind: count for kind, count in self._damage.most_common() if kind}
            examples = (self._requests[IMPOSSIBLE] + self._requests[SLIP])[:_EXAMPLES]
            section = KnownAnswers(manifest.tasks, self._grades.total(), damage, self._accuracy(), examples)
            yield Section("known_answers", section)

    def _doubts(self, manifest: Manifest) -> Iterator[Missing]:
        """Says why wrong answers that prove nothing are still no pass."""
        if not manifest.repeats_at_times and (share := self._early_slips.clearly_over(MOST_WRONG, FALSE_ALARMS)):
            yield Missing(
                f"{share} checked answers{share.scope} went wrong, which is over a third, and no contrast tells "
                "whether the model or the service is the cause.",
                "Hold it against a trusted deployment with --reference; if the model is that weak, set "
                "`answers: echo` in the scenario.",
            )
        if self._may_be_garbage:
            yield Missing(
                f"{self._damage['garbage_after_line']:,} answers turned to garbage at the end of a line. They were "
                "made to fill their output, so the model may only have been forced past its own end.",
                "Compare expected and received in the report, and run `firedamp check`, whose rounds of known "
                "answers let the model end.",
            )
        for contrast in self._ranked(manifest):
            if contrast.is_suspect:
                yield Missing(
                    f"Checked answers went wrong {contrast}. That is no chance, but the model is not ruled out.",
                    "Run it for longer, or hold it against a trusted deployment with --reference.",
                )

    def _not_covered(self, manifest: Manifest) -> Iterator[str]:
        doable = longest_with(manifest)
        if not self._grades.total():
            why = "the model did no task reliably" if manifest.tasks and not doable else "no task was set"
            yield f"output beyond the ticket ({why})"
            return
        if manifest.repeats_at_times:
            yield "output beyond the ticket, except by contrast on short prompts (the model did no task reliably)"
        if 0 < doable < max(manifest.tasks, default=0):
            yield f"output beyond the ticket on prompts over {doable:,} tokens (the model did no task reliably)"
        if weak := [name for name in manifest.models if not longest_with(manifest.of_model(name))]:
            yield f"output beyond the ticket from {', '.join(weak)} (no task was done reliably)"
        absent = {
            "faults": not manifest.plan,
            "APIs": len(manifest.scenario.endpoints) < 2,
            DECODED: True,
            "replicas": True,
        }
        if names := [name for name in self._contrasts.not_compared(manifest) if not absent.get(name)]:
            yield f"wrong answers that only a contrast would show, by {', '.join(names)}"
