"""What a hunt keeps in `run.json`: its settings, how far it has come, and what it has found."""

from msgspec import Struct

from firedamp.spec.episode import Episode, Request


class Geometry(Struct, frozen=True):
    """The speeds and sizes by which episodes are drawn and timed, as measured on the idle target."""

    overhead_s: float = 0.01
    prefill_token_s: float = 1e-4
    output_token_s: float = 0.02
    at_once: int = 1  # episodes on each driver: more, where the target answers several requests as fast as one
    page_tokens: int | None = None  # unknown, where the target counts no cached tokens
    opening_tokens: int = 0  # that two prompts have in common beside their prefix, such as the chat template's
    calibrated_tokens: int = 0  # the longest prompt that the floor was timed on

    def prefill_s(self, prompt_tokens: int) -> float:
        return self.overhead_s + prompt_tokens * self.prefill_token_s

    def decode_s(self, output_tokens: int) -> float:
        return output_tokens * self.output_token_s

    def work_s(self, request: Request) -> float:
        """Returns how long a request takes if nothing is cached, and its choices are written in turn."""
        return self.prefill_s(request.prompt_tokens) + request.choices * self.decode_s(request.output_tokens)

    def prefilled_in(self, seconds: float) -> int:
        return round(seconds / self.prefill_token_s)


class Rate(Struct, frozen=True):
    hits: int = 0
    plays: int = 0

    def plus(self, is_hit: bool) -> "Rate":
        return Rate(self.hits + is_hit, self.plays + 1)

    def __str__(self) -> str:
        return f"{self.hits} of {self.plays}"


class Rates(Struct, frozen=True):
    """How often a symptom showed in an episode, and in its two controls."""

    played: Rate = Rate()
    one_at_a_time: Rate = Rate()
    unshared: Rate = Rate()


class HuntFinding(Struct, frozen=True, kw_only=True):
    """One cause, with the smallest episode that showed it."""

    symptom: str
    watched: list[str] = []  # the requests in which the symptom counts, if not all
    episode: Episode
    rates: Rates
    needs: dict[str, str] = {}  # in words, by the feature
    is_shrunk: bool = False
    is_minimal: bool = False  # nothing more could be removed; or else time ran out
    first_events: int
    first_request: str
    after_requests: int  # of the search, when it first showed
    after_s: float
    expected: str = ""
    received: str = ""
    sightings: int = 1  # episodes that are put down to this cause
    files: list[str] = []


class Hunt(Struct, frozen=True, kw_only=True):
    duration_s: float = 1800.0
    per_finding_s: float = 300.0  # for each step: to vary, confirm and shrink it
    max_findings: int | None = None
    suspect: Episode | None = None  # `repro --shrink` follows this one up, and searches for no other
    suspected: str | None = None  # its symptom
    geometry: Geometry | None = None
    spent_s: float = 0.0
    episodes: int = 0
    requests: int = 0  # of those episodes, without replays
    dismissed: int = 0  # suspects that did not come back, or came back in their controls too
    untested: int = 0  # and those for which there was no time
    unsettled: int = 0  # and those that came back far more often than a model slips, and yet were not confirmed
    situations: dict[str, int] = {}  # that this target could be brought to: how many episodes reached each
    findings: list[HuntFinding] = []
