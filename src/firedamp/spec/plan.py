"""A fault plan: what is done to the target, and when. It names no scenario, so it serves any."""

from collections.abc import Callable, Iterable
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from firedamp.spec import units
from firedamp.spec.errors import suggestion
from firedamp.spec.loading import load, locate
from firedamp.spec.pods import Selector, Text
from firedamp.spec.registry import Registry
from firedamp.spec.roles import Role
from firedamp.spec.units import AmountText, Count, MomentText, Name, Share


class FaultValidator(Protocol):
    """The part of `chaos.fault.FaultKind` that reading a plan needs."""

    def validate(self, fault: "Fault") -> None: ...


FAULT_KINDS: Registry[FaultValidator] = Registry("kind of fault", "firedamp.chaos.faults")


def one_of(choices: Callable[[], Iterable[str]]) -> Meta:
    """Limits a name in a user's file to those registered by then. A stored run may hold any name."""

    def read(text: str) -> str:
        if (name := text.strip().lower()) not in choices():
            raise ValueError(f"{text!r} is not known; {suggestion(name, sorted(choices()))}")
        return name

    return Meta(extra={"read": read, "choices": choices})


Rejection = Literal["pool", "context", "queue", "credentials", "pool-edge"]


class Fault(Struct, frozen=True, omit_defaults=True):
    kind: Annotated[str, one_of(FAULT_KINDS.keys)]
    # From the start of the workload; or of `phase`; or, with `overlap`, of the fault that this one joins.
    at: MomentText = "0s"
    lasts: MomentText = field(default="10%", name="for")
    phase: Name | None = None
    every: MomentText | None = None
    overlap: bool = False
    role: Role | None = None
    count: Count = 1
    selector: Selector | None = None  # in place of `count`: every replica of the role that has such a pod
    process: Text | None = None  # is killed in the pods, which are left in place
    prompt_tokens: AmountText | None = None
    rejections: Annotated[list[Rejection], Meta(min_length=1)] | None = None
    burst: Annotated[int, Meta(gt=0, le=20_000)] = 256

    def __post_init__(self) -> None:
        if kind := FAULT_KINDS.get(self.kind):  # a stored run may name a plug-in's kind that is not loaded
            kind.validate(self)
        if self.overlap and (self.phase or self.every):
            raise ValueError("a fault that overlaps follows the one before it, so it takes no 'phase' or 'every'")
        if self.every and not units.moment(self.every).value:
            raise ValueError("'every' must be above zero")

    @property
    def on_nodes(self) -> bool:
        return self.role is not None


class BlastRadius(Struct, frozen=True):
    leave_standing: Annotated[int, Meta(ge=0)] = 1  # nodes of each role
    max_nodes: Count | None = None  # down at once, over all roles


class StopWhen(Struct, frozen=True):
    forbidden: bool = False
    useful_share_under: Share | None = None
    over_requests: Count = 50  # the latest, over which that share is taken


class Plan(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    name: str = ""
    description: str = ""
    rest: MomentText = "3%"  # of calm after each recovery, however late the next fault is
    blast_radius: BlastRadius = BlastRadius()
    stop_when: StopWhen = StopWhen()
    faults: Annotated[list[Fault], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if self.faults[0].overlap:
            raise ValueError("the first fault has none before it to overlap")


def load_plan(name: str) -> Plan:
    path = locate(name, "chaos")
    plan = load(path, Plan)
    return replace(plan, name=plan.name or path.stem)
