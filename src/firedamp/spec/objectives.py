"""What a scenario requires of the service."""

from typing import Annotated

from msgspec import Meta, Struct, field

from firedamp.spec import units
from firedamp.spec.units import Name, PositiveSeconds, Share, Tokens

PositiveShare = Annotated[float, Meta(gt=0, le=1, extra={"read": units.share_of_whole})]
TokenRate = Annotated[float, Meta(gt=0, extra={"read": units.rate_per_s})]
Growth = Annotated[float, Meta(gt=0, extra={"read": units.share})]


class Objective(Struct, frozen=True, omit_defaults=True):
    tenants: list[Name] = []  # each is judged alone; with none named, all are judged together
    prompts_over: Tokens | None = None
    prompts_up_to: Tokens | None = None
    calm_only: bool = False
    first_token_s: PositiveSeconds | None = field(default=None, name="first_token")
    first_answer_s: PositiveSeconds | None = field(default=None, name="first_answer")
    between_tokens_s: PositiveSeconds | None = field(default=None, name="between_tokens")
    gap_s: PositiveSeconds | None = field(default=None, name="gap")
    longest_gap_s: PositiveSeconds | None = field(default=None, name="longest_gap")
    total_s: PositiveSeconds | None = field(default=None, name="total")
    user_tokens_per_s: TokenRate | None = None  # which bounds `between_tokens`
    met_by: PositiveShare = 0.95  # of useful answers for each time, or of their gaps
    output_tokens_per_s: TokenRate | None = None
    cached_share: PositiveShare | None = None  # of prompt tokens
    useful_share: Share | None = None
    leak_rate_under: Annotated[float, Meta(gt=0, lt=1, extra={"read": units.share_under_whole})] | None = None

    def __post_init__(self) -> None:
        if not (self.bounds_requests or self.output_tokens_per_s or self.leak_rate_under):
            raise ValueError("give a bound, such as 'first_token', 'longest_gap', 'useful_share' or 'leak_rate_under'")
        if self.output_tokens_per_s and self.calm_only:
            raise ValueError("'output_tokens_per_s' is over the whole run, so it can't be 'calm_only'")
        if self.prompts_over and self.prompts_up_to and self.prompts_over >= self.prompts_up_to:
            raise ValueError("'prompts_over' must be less than 'prompts_up_to'")

    @property
    def subjects(self) -> list[str | None]:
        """Each tenant that is judged alone, or None for all together."""
        return [*self.tenants] or [None]

    @property
    def times_s(self) -> dict[str, float]:
        for_speed_s = 1 / self.user_tokens_per_s if self.user_tokens_per_s else None
        stated = {
            "first_token": self.first_token_s,
            "first_answer": self.first_answer_s,
            "between_tokens": min(filter(None, (self.between_tokens_s, for_speed_s)), default=None),
            "gap": self.gap_s,
            "longest_gap": self.longest_gap_s,
            "total": self.total_s,
        }
        return {measure: seconds for measure, seconds in stated.items() if seconds}

    @property
    def bounds_requests(self) -> bool:
        """Whether it has a bound that holds at any rate, and in a run of any length."""
        return bool(self.times_s or self.useful_share is not None or self.cached_share)


class Drift(Struct, frozen=True):
    """How much worse the end of a run may be than its start."""

    latency: Growth = 0.5  # of the first window's
    idle_kv: Share = 0.05  # of the pool
