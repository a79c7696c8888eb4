"""`episode_fault`: an episode gives wrong answers or errors, and the same requests sent one at a time don't."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np

from firedamp.judge.check import Check, NotCovered, Result, Run, Section, register_check
from firedamp.judge.columns import NEVER_HEARD, Columns, Mask
from firedamp.judge.missing import Missing
from firedamp.judge.stats.breakdown import MAX_REQUESTS
from firedamp.judge.symptoms import standing, symptoms
from firedamp.record.hunt import Rate, Rates
from firedamp.record.summary import Finding, HuntResult
from firedamp.spec.episode import ERROR, GARBLED_ANSWER, WRONG_ANSWER
from firedamp.traffic.episodes import REPLAY

_EDGE_TOKENS = 16
_WORDS = {GARBLED_ANSWER: "a garbled answer", WRONG_ANSWER: "a wrong answer", ERROR: "an error"}


def case_name(symptom: str, number: int) -> str:
    """Names a test of one suspect, as the column `variant` has it."""
    return f"{symptom} {number}"


def _words(case: str, rates: Rates) -> str:
    unshared = f", and {rates.unshared} with nothing shared either" if rates.unshared.plays else ""
    return (
        f"{rates.played} replays of an episode had {_WORDS[case.split()[0]]}, against {rates.one_at_a_time} with its "
        f"requests sent one at a time{unshared}"
    )


def _served(rows: Columns) -> Mask:
    """Finds the requests that were answered, or that met a fault, or that were rightly refused at the very limit."""
    over_tokens = rows["prompt_tokens"] - (rows.manifest.target.limits.tokens or np.inf)
    is_at_the_limit = (over_tokens <= _EDGE_TOKENS) & (over_tokens + rows["output_tokens"] >= -_EDGE_TOKENS)
    is_answered = rows.has("finish_reason") & ~rows.has("refusal")
    return np.asarray(is_answered | ~rows.calm | (rows.refused_for_length & is_at_the_limit))


@register_check
class Episodes(Check):
    name = "episodes"
    order = 54
    next_steps: ClassVar = {
        "episode_fault": (
            "Report it to the engine's maintainers, with the script and the report that the hunt wrote. Keep its "
            "episode in CI until it is mended."
        ),
    }

    def __init__(self) -> None:
        self._plays: dict[tuple[str, str], dict[int, bool]] = defaultdict(dict)  # by case and arm: which were hits
        self._hits: dict[str, list[str]] = defaultdict(list)  # requests, by case
        self._sent: Counter[str] = Counter()
        self._served: Counter[str] = Counter()
        self._errors: list[str] = []
        self._error_count = 0

    def update(self, rows: Columns) -> None:
        if rows.rows["episode"].null_count == len(rows.rows):
            return
        shown = symptoms(rows)
        first_plays = rows.has("episode") & ~rows.among("sent_by", REPLAY) & ~rows.among("outcome", *NEVER_HEARD)
        errors = first_plays & rows.has("trial") & shown[ERROR]  # those of bystanders count among the workload's
        self._errors, self._error_count = rows.request_ids(errors, MAX_REQUESTS), int(errors.sum())
        # A scenario's episode needs every one of its requests. In a hunt, their names mean nothing.
        names = rows["event"] if rows.manifest.scenario.episode else np.full(len(first_plays), "")
        self._sent.update(names[first_plays].tolist())
        self._served.update(names[first_plays & _served(rows)].tolist())
        in_cases = np.flatnonzero(rows.among("sent_by", REPLAY) & rows.has("variant"))
        for at, row in zip(
            in_cases, rows.rows.select(["variant", "arm", "episode"]).take(in_cases).to_pylist(), strict=True
        ):
            plays, is_hit = self._plays[row["variant"], row["arm"]], bool(shown[row["variant"].split()[0]][at])
            plays[row["episode"]] = plays.get(row["episode"], False) or is_hit
            if is_hit and row["arm"] == "cross":
                self._hits[row["variant"]].append(rows.rows["request_id"][at].as_py())

    def merge(self, other: Self) -> None:
        self._sent.update(other._sent)
        self._served.update(other._served)
        self._error_count += other._error_count
        self._errors = (self._errors + other._errors)[:MAX_REQUESTS]
        for key, plays in other._plays.items():
            self._plays[key] |= {play: is_hit or self._plays[key].get(play, False) for play, is_hit in plays.items()}
        for case, requests in other._hits.items():
            self._hits[case] += requests

    def _cases(self, wanted: str) -> Iterator[tuple[str, Rates]]:
        for case in self._hits:
            arms = (self._plays.get((case, arm), {}) for arm in ("cross", "control", "cold"))
            if standing(rates := Rates(*(Rate(sum(arm.values()), len(arm)) for arm in arms))) == wanted:
                yield case, rates

    def result(self, run: Run) -> Result:
        if not run.manifest.plays_episodes:
            return
        for case, rates in self._cases("confirmed"):
            yield Finding("episode_fault", "fail", len(self._hits[case]), self._hits[case], f"{_words(case, rates)}.")
        for case, rates in self._cases("in doubt"):
            yield Missing(f"{_words(case, rates)}. That is too few to be sure of.", "Go on for longer.")
        if errors := self._error_count:
            words = f"{errors:,} of {self._sent.total():,} requests of episodes met an error."
            yield Finding("error_rate", "warn", errors, self._errors, words)
        hunt = run.manifest.hunt
        if not (run.manifest.stopped or (hunt and hunt.suspect)):
            yield from self._unserved()
        if hunt:
            yield Section(
                "hunt", HuntResult(hunt.episodes, hunt.requests, hunt.dismissed, hunt.situations, hunt.findings)
            )
            if never := [situation for situation, episodes in hunt.situations.items() if not episodes]:
                yield NotCovered(f"situations that no episode was seen to reach ({', '.join(never)})")
            if hunt.unsettled:
                cause = f"{hunt.unsettled:,} garbled answer(s) or error(s) kept coming back in replays, with no proof."
                yield Missing(cause, "Go on for longer, with a greater --per-finding.")
            if hunt.untested:
                yield NotCovered(
                    f"the cause of {hunt.untested:,} episode(s) with a wrong answer or an error (no time to test)"
                )

    def _unserved(self) -> Iterator[Missing]:
        if not self._sent:
            yield Missing("No request of an episode had an outcome.", "Go on for longer, or leave one uncancelled.")
        for name, sent in self._sent.items():
            if 2 * (served := self._served[name]) <= sent:
                whose = f"named {name}" if name else "of episodes"
                cause = f"Only {served:,} of the {sent:,} requests {whose} were answered."
                yield Missing(cause, "The column `error` has what came back.")
