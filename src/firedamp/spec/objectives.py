"""What a scenario requires of the service."""

from typing import Annotated

from msgspec import Meta, Struct, field

from firedamp.spec import units
from firedamp.spec.units import Name, PositiveSeconds, Share, Tokens

PositiveShare = Annotated[float, Meta(gt=0, le=1, extra={"read": units.share_of_whole})]
Growth = Annotated[float, Meta(gt=0, extra={"read": units.share})]


class Objective(Struct, frozen=True, omit_defaults=True):
    tenants: list[Name] = []  # each is judged alone; with none named, all are judged together
    prompts_over: Tokens | None = None
    prompts_up_to: Tokens | None = None
    calm_only: bool = False
    first_token_s: PositiveSeconds | None = field(default=None, name="first_token")
    between_tokens_s: PositiveSeconds | None = field(default=None, name="between_tokens")
    total_s: PositiveSeconds | None = field(default=None, name="total")
    met_by: PositiveShare = 0.95  # of useful answers, for each time
    useful_share: Share | None = None
    leak_rate_under: Annotated[float, Meta(gt=0, lt=1, extra={"read": units.share_under_whole})] | None = None

    def __post_init__(self) -> None:
        if not self.times_s and self.useful_share is None and self.leak_rate_under is None:
            raise ValueError("give 'first_token', 'between_tokens', 'total', 'useful_share' or 'leak_rate_under'")
        if self.prompts_over and self.prompts_up_to and self.prompts_over >= self.prompts_up_to:
            raise ValueError("'prompts_over' must be less than 'prompts_up_to'")

    @property
    def subjects(self) -> list[str | None]:
        """Each tenant that is judged alone, or None for all together."""
        return [*self.tenants] or [None]

    @property
    def times_s(self) -> dict[str, float]:
        stated = {"first_token": self.first_token_s, "between_tokens": self.between_tokens_s, "total": self.total_s}
        return {measure: seconds for measure, seconds in stated.items() if seconds}


class Drift(Struct, frozen=True):
    """How much worse the end of a run may be than its start."""

    latency: Growth = 0.5  # of the first window's
    idle_kv: Share = 0.05  # of the pool
