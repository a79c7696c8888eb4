"""Sets entries against the first, ranks those that are alike, and gates on a regression."""

from collections.abc import Iterator, Sequence
from typing import get_args

from msgspec.structs import replace

from firedamp.judge.compare.accuracy import accuracy_change
from firedamp.judge.compare.entries import ACCURACY, CAPACITY, SESSIONS, THROUGHPUT, USERS, VERIFIED
from firedamp.judge.stats.intervals import bounded_change, paired_change
from firedamp.record.comparison import Comparison, Contrast, Entry, Estimate, Gate
from firedamp.record.summary import Verdict
from firedamp.spec.scenario import Sharing

FIGURE_WORDS = {
    CAPACITY: "capacity",
    SESSIONS: "sessions sustained",
    USERS: "users sustained",
    THROUGHPUT: "useful throughput",
    VERIFIED: "verified tokens",
    ACCURACY: "accuracy",
    "first_token_p50_s": "first token p50",
    "first_token_p90_s": "first token p90",
    "first_answer_p50_s": "first answer token p50",
    "between_tokens_p50_s": "between tokens p50",
    "between_tokens_p90_s": "between tokens p90",
    "longest_gap_p50_s": "longest gap p50",
    "longest_gap_p99_s": "longest gap p99",
    "total_p50_s": "total time p50",
    "total_p90_s": "total time p90",
}
# The first with a clear difference decides. At a fixed rate, all that keep up have the same throughput.
_RANKED_BY = CAPACITY, SESSIONS, USERS, THROUGHPUT, "total_p50_s"
# These can fail the gate, but never leave it in doubt, since not every run has them, and a tail is noisy.
_ONLY_IF_CLEAR = (
    ACCURACY,
    VERIFIED,
    "first_answer_p50_s",
    "between_tokens_p90_s",
    "longest_gap_p50_s",
    "longest_gap_p99_s",
)
_STALL_S = 0.5


def compare(entries: Sequence[Entry], max_regression: float | None = None) -> Comparison:
    contrasts = [_contrast(entries, at) for at in range(1, len(entries))]
    gate = None if max_regression is None else _gate(entries, contrasts, max_regression)
    return Comparison(entries=_ranked(entries), contrasts=contrasts, gate=gate)


def loss(figure: str, change: Estimate) -> Estimate:
    """A change, signed so that more is worse."""
    if figure not in (CAPACITY, SESSIONS, USERS, THROUGHPUT, VERIFIED, ACCURACY):
        return change
    low, high = (None if end is None else -end for end in (change.high, change.low))
    return Estimate(-change.value, low, high)


def _scope(entry: Entry) -> tuple[str, list[str]]:
    return entry.boundary.sharing, sorted(entry.boundary.kept_apart)


def _narrowness(entry: Entry) -> tuple[int, int]:
    return entry.boundary.groups, -get_args(Sharing).index(entry.boundary.sharing)


def _differs(entry: Entry, other: Entry) -> list[str]:
    if entry.kind != other.kind:
        return ["kind (a run and a search)"]
    return [name for name in entry.workload | other.workload if entry.workload.get(name) != other.workload.get(name)]


def adds_nothing(figure: str, entries: Sequence[Entry]) -> bool:
    """With no reasoning, the first answer token is the first token."""
    return figure == "first_answer_p50_s" and all(
        entry.figures.get(figure) in (None, entry.figures.get("first_token_p50_s")) for entry in entries
    )


def _changes(entry: Entry, base: Entry) -> dict[str, Estimate]:
    if "fail" in (entry.verdict, base.verdict):
        return {}
    changes, known, base_known = {}, entry.known_answers, base.known_answers
    # Another task leaves another share of the output unchecked, and a search's figure has no upper end.
    verifies_alike = entry.kind == "run" and known and base_known and known.tasks == base_known.tasks
    for name, figure in entry.figures.items():
        if name == ACCURACY:
            if known and base_known and (change := accuracy_change(known, base_known)):
                changes[name] = change
        elif adds_nothing(name, (entry, base)):
            continue
        elif (theirs := base.figures.get(name)) and theirs.value and (name != VERIFIED or verifies_alike):
            changes[name] = (
                paired_change(figure.value, entry.sections[name], theirs.value, base.sections[name])
                if name in entry.sections and name in base.sections
                else bounded_change(figure, theirs)
            )
    return changes


def _contrast(entries: Sequence[Entry], at: int) -> Contrast:
    entry, base = entries[at], entries[0]
    scope = ["scope"] if _scope(entry) != _scope(base) else []
    if differs := _differs(entry, base):
        return Contrast(entry=at, against=0, relation="unlike", differs=differs + scope)
    if not scope:
        return Contrast(entry=at, against=0, relation="like", changes=_changes(entry, base))
    narrow, wide = (at, 0) if _narrowness(entry) >= _narrowness(base) else (0, at)
    changes = _changes(entries[narrow], entries[wide])
    return Contrast(entry=narrow, against=wide, relation="isolation", differs=scope, changes=changes)


def _is_ahead(entry: Entry, other: Entry) -> bool:
    changes = _changes(entry, other)
    for lost in (loss(figure, changes[figure]) for figure in _RANKED_BY if figure in changes):
        if lost.high is not None and lost.high < 0:
            return True
        if lost.low is not None and lost.low > 0:
            return False
    return False


def _ranked(entries: Sequence[Entry]) -> list[Entry]:
    """Ranks only the entries that passed and are like the first, so that there is one ranking."""
    base = entries[0]
    comparable = [
        entry
        for entry in entries
        if entry.verdict == "pass" and entry.figures and not _differs(entry, base) and _scope(entry) == _scope(base)
    ]
    return [
        replace(entry, rank=1 + sum(_is_ahead(other, entry) for other in comparable if other is not entry))
        if len(comparable) > 1 and entry in comparable
        else entry
        for entry in entries
    ]


def _gate(entries: Sequence[Entry], contrasts: list[Contrast], allowed: float) -> Gate:
    found = [
        reason
        for entry, contrast in zip(entries[1:], contrasts, strict=True)
        for reason in _gate_reasons(entry, entries[0], contrast, allowed)
    ]
    verdict: Verdict = "fail" if any(kind == "fail" for kind, _ in found) else "inconclusive" if found else "pass"
    return Gate(allowed, verdict, list(dict.fromkeys(reason for kind, reason in found if kind == verdict)))


def _may_stall(figure: str, lost: float, base: Entry) -> bool:
    """A stall in a few streams moves only a tail that a short run can't bound. One so long is no noise."""
    return figure == "longest_gap_p99_s" and lost > 1 and lost * base.figures[figure].value > _STALL_S


def _gate_reasons(entry: Entry, base: Entry, contrast: Contrast, allowed: float) -> Iterator[tuple[Verdict, str]]:
    if entry.verdict == "fail":
        yield "fail", f"{entry.name} failed."
    elif contrast.relation != "like":
        yield "inconclusive", f"{entry.name} differs from {base.name} in {', '.join(contrast.differs)}. Run both alike."
    elif doubtful := [each.name for each in (base, entry) if each.verdict != "pass"]:
        yield "inconclusive", f"{' and '.join(doubtful)} did not pass. `firedamp report` says why."
    elif not contrast.changes.keys() - _ONLY_IF_CLEAR:
        yield "inconclusive", f"{entry.name} and {base.name} have no figure in common. Run both for longer."
    else:
        unsure = []
        for figure in base.figures:
            lost = loss(figure, contrast.changes.get(figure, Estimate(0.0)))
            is_open = lost.high is None or lost.high > allowed
            if lost.low is not None and lost.low > allowed:
                yield "fail", f"The {FIGURE_WORDS[figure]} of {entry.name} is {lost.value:.0%} worse."
            elif _may_stall(figure, lost.value, base) or (figure not in _ONLY_IF_CLEAR and is_open):
                unsure.append(FIGURE_WORDS[figure])
        if unsure:
            yield (
                "inconclusive",
                f"For {entry.name}, the intervals are too wide to tell: {', '.join(unsure)}. Run both for longer.",
            )
