"""A fault plan: what is done to the target, and when. It names no scenario, so it serves any."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from firedamp.spec.loading import load, locate
from firedamp.spec.target import Role
from firedamp.spec.units import Count, MomentText


class Fault(Struct, frozen=True):
    kind: Literal["kill"]
    at: MomentText
    lasts: MomentText = field(default="10%", name="for")
    role: Role = "prefill"
    count: Count = 1


class Plan(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    name: str = ""
    description: str = ""
    faults: Annotated[list[Fault], Meta(min_length=1)]


def load_plan(name: str) -> Plan:
    path = locate(name, "chaos")
    plan = load(path, Plan)
    return replace(plan, name=plan.name or path.stem)
