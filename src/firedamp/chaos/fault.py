"""The seam for kinds of fault. Each kind is a subclass that registers itself, in `faults/` or in a plug-in."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, TypeVar, get_args

from firedamp.chaos import in_flight_probes
from firedamp.chaos.sender import FaultContext, Proof, Sender, describe_prompts
from firedamp.drive.driver import Driver
from firedamp.record.manifest import Manifest
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys
from firedamp.spec.plan import FAULT_KINDS, Fault
from firedamp.spec.roles import Role
from firedamp.spec.target import Node

K = TypeVar("K", bound="FaultKind")


class ScheduledFault(NamedTuple):
    name: str
    fault: Fault
    nodes: list[Node]


class FaultKind:
    """What every kind of fault provides. One instance serves all runs, so it keeps no state."""

    name: ClassVar[str]
    own_keys: ClassVar[tuple[str, ...]] = ()  # which it takes of a plan's `selector`, `process` and `rejections`

    def describe(self, fault: Fault, manifest: Manifest) -> str:
        """Returns the words that follow the fault's name in `firedamp plan` and in the request for consent."""
        raise NotImplementedError

    def validate(self, fault: Fault) -> None:
        """Raises ValueError if the fault's keys are wrong, whatever the target."""
        for key in "selector", "process", "rejections":
            if getattr(fault, key) and key not in self.own_keys:
                owners = (name for name, kind in kinds_of(FaultKind).items() if key in kind.own_keys)
                raise ValueError(f"{key!r} belongs to {' and '.join(owners)}")

    def check(self, fault: Fault, manifest: Manifest, keys: Keys) -> None:
        """Raises InputError if this target gives no way to inject the fault. It changes nothing."""

    def check_overlap(self, fault: Fault, earlier: list[Fault]) -> None:
        """Raises InputError if the fault can't join those that are under way."""

    def most_held(self, fault: Fault, manifest: Manifest) -> int:
        """Returns how many requests the fault may hold open, if that is enough to run out of files."""
        return 0


class TrafficFault(FaultKind):
    """A kind of fault that is made of requests. Its coroutines run on a driver, which may be on another machine."""

    def validate(self, fault: Fault) -> None:
        if fault.role or fault.count != 1:
            raise ValueError(f"'role' and 'count' choose nodes, which {fault.kind} does not")
        super().validate(fault)

    def needs_preparation(self, fault: Fault, manifest: Manifest) -> bool:
        return False

    async def prepare(self, sender: Sender) -> None:
        """Learns how the target behaves before any fault. It runs once, if `needs_preparation` says so."""

    async def inject(self, sender: Sender) -> Proof:
        """Sends requests while `sender.time_left`, and says whether they took effect. Held ones are then hung up."""
        raise NotImplementedError


class NodeFaultKind(FaultKind):
    """A kind of fault that takes nodes down. `OnProcess`, `OnPods` or a plug-in's back end says how."""

    past_tense: ClassVar[str]  # opens the proof, as in "killed a with 3 requests in flight"
    is_graceful: ClassVar[bool] = False  # the node may finish its work first, and so take long to go
    needs_work_in_flight: ClassVar[bool] = False  # or else it proves nothing
    stays_down_on_pods: ClassVar[bool] = False  # Kubernetes doesn't undo it at once
    why_not_on_pods: ClassVar[str | None] = None

    def validate(self, fault: Fault) -> None:
        if not fault.role:
            raise ValueError(f"{fault.kind} needs a 'role': {', '.join(get_args(Role))}")
        super().validate(fault)
        if fault.selector and fault.count != 1:
            raise ValueError("'selector' takes all that it matches, so it has no 'count'")

    def needs_pods(self, fault: Fault) -> bool:
        return bool(fault.selector or fault.process)

    def describe_nodes(self, fault: Fault, names: str) -> str:
        return f"{fault.process} in {names}" if fault.process else names

    def describe(self, fault: Fault, manifest: Manifest) -> str:
        return f"under {describe_prompts(fault, manifest, in_flight_probes.PROMPT_SHARE)}"


def register_fault(kind: type[K]) -> type[K]:
    """Makes a kind of fault known to plans, `allow` lists and schemas by its `name`. It is a class decorator."""
    if kind.name != kind.name.strip().lower():
        raise InputError(f"the name of a kind of fault must be in lower case, and {kind.name!r} is not")
    FAULT_KINDS.add(kind.name, kind())
    return kind


def kinds_of(base: type[K]) -> dict[str, K]:
    return {name: kind for name, kind in sorted(FAULT_KINDS.items()) if isinstance(kind, base)}


def kind_named(name: str, base: type[K]) -> K:
    """Returns a registered kind. Raises InputError for one that only a stored run knows."""
    if not isinstance(kind := FAULT_KINDS.get(name), base):
        raise InputError(f"{name!r} is not a fault that this version knows; if a plug-in adds it, load that")
    return kind


@dataclass
class TrafficFaultSource:
    """Runs a traffic fault's `inject`, or else its `prepare`, on a driver."""

    context: FaultContext
    only_prepares: bool = False

    async def play(self, driver: Driver) -> Proof:
        kind = kind_named(self.context.fault.kind, TrafficFault)
        with Sender(driver, self.context) as sender:
            if not self.only_prepares:
                return await kind.inject(sender)
            await kind.prepare(sender)
            return Proof(True, "prepared")


class Notifier(Protocol):
    """Tells the user what faults do."""

    def say(self, message: str) -> None: ...

    def alarm(self, message: str) -> None:
        """Tells of something that needs a person now."""
