"""`run.json`: all that is needed, beside the rows, to rebuild each prompt and to judge the run again."""

from datetime import datetime
from typing import Any, Literal, Self

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from firedamp.record.hunt import Hunt
from firedamp.spec.plan import Plan
from firedamp.spec.scenario import Scenario
from firedamp.spec.target import ModelLimits, Target

FORMAT = 1
GENERATOR = 3  # changes whenever the same recipe would give other bytes; earlier ones can still be built

Task = Literal["lines", "copy", "repeat", "echo"]  # from the hardest; all but the last have known answers
KNOWN_ANSWERS: tuple[Task, ...] = ("lines", "copy", "repeat")
CallTask = Literal["call", "calls"]
CALLS: dict[str, int] = {"call": 1, "calls": 2}  # how many tool calls each asks for
KeepAnswers = Literal["all", "flagged", "none"]


class Cost(Struct, frozen=True):
    """What the parts of one tenant's prompts cost in tokens. The defaults are an estimate for common tokenizers."""

    fixed: float = 85.0
    block: float = 125.0
    pad_word: float = 1.125
    needle: float = 30.0
    ticket_word: float = 0.0  # learnt only where tickets are to hold one


_ESTIMATE = Cost()


class PartCosts(Struct, frozen=True):
    """What each kind of part costs beside its blocks and padding, and what the tool definitions cost."""

    system: float = 32.0
    public: float = 24.0
    shared: float = 36.0
    turn: float = 48.0
    result: float = 80.0
    preamble: float = 1.0
    tools: float = 500.0
    public_block: float = 80.0


class Costs(Struct, frozen=True):
    tenants: dict[str, Cost] = {}  # and groups, where they own documents
    estimated: bool = True
    # A length may be off by this share of itself, plus so many tokens.
    error_share: float = 0.35
    error_tokens: int = 4
    parts: PartCosts = PartCosts()
    image: float = 0.0  # with the words that ask for its needle
    passages: list[float] = []  # of the corpus, each with its line end
    run_tokens: int = 0  # of marked lines that stand together between passages: what the longest answer can hold
    # What a task's question costs beyond that of `echo`.
    questions: dict[str, float] = field(
        default_factory=lambda: {"lines": 56.0, "copy": 20.0, "repeat": -26.0, "call": 10.0, "calls": 56.0}
    )

    def of(self, tenant: str) -> Cost:
        return self.tenants.get(tenant, _ESTIMATE)

    @property
    def pad_word(self) -> float:
        """It is the same for all."""
        return next(iter(self.tenants.values()), _ESTIMATE).pad_word


class Calibration(Struct, frozen=True):
    """The fastest first token seen at each length of cold prompt. The floor follows from it."""

    fastest_s: dict[int, float] = {}
    overhead_s: float = 0.0
    lowered_to: dict[int, float] = {}  # the share of its fastest time that proven answers have since shown
    of_models: "dict[str, Calibration]" = {}  # other than the target's own


EDGE_SEARCH, REUSE, REPLICAS = "edge-search", "reuse", "replicas"  # parts of `check`
NO_TIME, OUT_OF_TIME = "--duration left no time for it", "--duration ran out during it"


class Audit(Struct, frozen=True):
    """The plan of `check`."""

    replicas: int
    repeats: int  # of the longest probe, streamed and again unstreamed
    into_edge: bool = False
    pools: dict[str, int] = {}  # by node
    auto_truncate: bool = False
    single_servers: bool = False  # each engine is known to do its own prefill and decode
    answer_tokens: int = 0  # that the longest probe leaves free, where reasoning was found to need more than usual
    left_out: dict[str, str] = {}  # by the name of each part that was not run to its end: why not
    only: list[str] = []
    keep_going: bool = False  # after a failure
    within_s: float | None = None
    pins: list[str] = []  # the replicas that a request can be sent to through the target, if all can
    direct: list[str] = []  # the nodes that answered at their own URLs


class ReuseAudit(Struct, frozen=True):
    """One planned test of whether `prober` gets hits on what `planter` has sent."""

    name: str
    condition: Literal["calm", "load", "eviction", "fault", "endpoints", "to-unsalted", "from-unsalted", "change"]
    planter: str
    prober: str
    phase: int  # whose groups hold; -1 before the first


class TraceFacts(Struct, frozen=True):
    """Of the rows that are replayed."""

    rows: int
    prompt_tokens: int
    output_tokens: int
    implied_hit_share: float  # of prompt tokens, in one cache that forgets nothing
    outputs_lengthened: int


class Corpus(Struct, frozen=True):
    sha256: str  # of all its text, in UTF-8 with Unix line ends
    sizes: list[int]  # that it was cut to, in characters
    passages: list[str] = []  # those in use, which are never stored


class Gap(Struct, frozen=True):
    """A time for which part of the tester, or all of it, was down."""

    part: Literal["run", "driver", "collector"]
    began_at: datetime
    seconds: float
    at_s: float  # on the run's clock, which stands still while the run itself is down
    worker: int | None = None
    first_index: int = 0  # is added to the workload's indices after the run's own gap, to keep clear of any in use


class Miscount(Struct, frozen=True):
    """Two prompts, or outputs, of one length that the target counted differently. Then no such count is trusted."""

    of: Literal["prompt", "output"]
    requests: list[str]
    streamed_tokens: int
    unstreamed_tokens: int


class Inferred(Struct, frozen=True):
    """What only all of a run's rows together can tell."""

    longest_prompt_tokens: int = 0  # that was answered
    longest_total_tokens: int = 0  # likewise, with its output budget
    refuses_longer: bool = False  # a 4xx came above those lengths and not below, so it refuses a length, in any words
    answered_since: bool = False  # a prompt was answered after the first such 4xx, which rules out an outage
    fallback_models: list[str] = []  # names that answered only the longest prompts
    keys_refused_after_s: dict[str, float] = {}  # by tenant: its last answer, after which its key was only refused
    of_models: "dict[str, Inferred]" = {}  # other than the target's own


class Api(Struct, frozen=True):
    """What the first probes learnt of one API. The fields mean what those of the target's own API do."""

    unserved: str | None = None  # what a short request met, if that was no answer
    rejected_fields: list[str] = []
    padding: list[str] = []
    padding_proven: bool = False
    served_models: list[str] = []
    extra_tokens: int = 0  # that a prompt costs here, over what it does on the target's own API


class ToolUse(Struct, frozen=True):
    """What an API that takes tools was seen to do with them."""

    results: bool = False  # it puts a tool's result in the prompt
    calls: int = 0  # that a request may ask for at once


class AccuracyCell(Struct, frozen=True):
    """Calm answers to one task, at one length, depth and size of output."""

    task: Task
    band: int  # of prompt lengths
    depth: int | None  # the fifth of the prompt in which the lines were; none where they were in several
    output_size: int  # the bit length of the output budget
    answers: int
    wrong: int


class Reference(Struct, frozen=True):
    """A trusted run's accuracy, which this one is held against."""

    name: str
    tasks: dict[int, Task]
    cells: list[AccuracyCell]


class ModelFacts(Struct, frozen=True, kw_only=True):
    """What the first probes have found out about one model."""

    tenants: list[str] = []  # that send to it, unless all may
    served_models: list[str] = []  # the names under which the target answered before the load
    repeats_codes: bool = False  # the model was seen to, before the load
    costs: Costs = Costs()
    miscounts: list[Miscount] = []
    padding: list[str] = []
    padding_proven: bool = False  # it was seen to make the target write on where it would have stopped
    rejected_fields: list[str] = []  # optional fields that the target turned down, and so is not sent
    reasoning_allowance: int = 0  # tokens added to output budgets, for a model that reasons before it answers
    hides_reasoning: bool = False  # it needs that allowance, and no reply shows or counts its reasoning
    opens_in_reasoning: bool = False  # its chat template opens `<think>`, so only `</think>` shows in its answers
    tasks: dict[int, Task] = {}  # the hardest that the model did reliably, on prompts of up to so many tokens
    repeats_at_times: bool = False  # the model did no task reliably, but `repeat` often enough for `check`'s contrasts
    repeats_last_answer: bool = False  # reliably; it is tried only for sessions
    other_apis: dict[str, Api] = {}  # those that were tried, beside the target's own
    tool_use: dict[str, ToolUse] = {}  # by the name of each API that answered a request with tools


class OtherModel(ModelFacts, frozen=True, kw_only=True):
    """A model that the scenario names, and that is not the target's own."""

    limits: ModelLimits


class TargetFacts(ModelFacts, frozen=True, kw_only=True):
    """What the run has found out about its target, with the facts of the target's own model."""

    idle_kv: dict[str, list[float]] = {}  # by node: the share of its pool in use, before the load and after
    engine: str | None = None
    engine_version: str | None = None
    images: dict[str, list[str]] = {}  # by role: the digests that its pods ran, at any time in the run
    calibration: Calibration = Calibration()
    models: dict[str, OtherModel] = {}
    adapters: dict[str, dict[str, Any]] = {}  # that are tested: by name, the body's fields that choose each
    inferred: Inferred | None = None  # once it has ended


class FactsAndSettings(TargetFacts, frozen=True, kw_only=True):
    """Adds what the run was told to do, which is fixed before the load."""

    format: int = FORMAT
    generator: int = GENERATOR
    firedamp: str
    seed: int
    nonce: str
    started_at: datetime
    command: Literal["run", "hunt", "other"] = "other"  # only the first two can be resumed
    workers: int = 1
    scenario: Scenario
    target: Target
    plan: Plan | None = None
    audit: Audit | None = None
    hunt: Hunt | None = None  # which also holds how far it has come
    paced_by: Literal["scenario", "locust"] = "scenario"
    identities: dict[str, int] = {}  # tenants with the same number look alike to the target
    credentials: dict[str, int] = {}  # likewise, whatever their groups are told as
    dealt_keys: dict[str, int] = {}  # which of the target's each tenant has; older runs dealt them in turn
    reuse_audits: list[ReuseAudit] = []
    trace: TraceFacts | None = None
    corpus: Corpus | None = None
    # TARGET and SCENARIO as they were typed, but a file by its full path. A resumed run reads its secrets there.
    target_given: str = ""
    scenario_given: str = ""
    labels: dict[str, str] = {}  # the operator's own words on what was tested
    floor: Literal["calibrated", "saved", "stated", "off"] = "calibrated"
    reference: Reference | None = None
    strict: bool = False
    load_only: bool = False  # every complete answer counts as useful
    plugin_checks: list[str] = []  # their names only: a run folder never says where code is
    keep_answers: KeepAnswers = "flagged"
    max_total_tokens: int | None = None

    @property
    def plays_episodes(self) -> bool:
        """If it does, the plan only says which faults they may have."""
        return bool(self.hunt or self.scenario.episode)

    @property
    def is_plain_load(self) -> bool:
        """Whether nothing waits on news of the load, so that its parts may report less often, at far less CPU."""
        return self.command == "run" and not (self.plan or self.tries_all_features)

    @property
    def tries_all_features(self) -> bool:
        """Whether it may use any API and any length, whatever its workload has."""
        return bool(self.audit or self.plays_episodes)

    @property
    def largest_pool(self) -> int | None:
        return max([self.target.pool_tokens or 0, *(self.audit.pools.values() if self.audit else ())]) or None

    @property
    def lasting_tenants(self) -> list[str]:
        """Those that can send to the target's model throughout, as faults and audits do."""
        lasting = self.scenario.lasting_tenants
        return [name for name in lasting if name in self.tenants] or lasting if self.tenants else lasting

    def of_model(self, name: str | None) -> Self:
        """Returns the run as it would be if this model, as a recipe names it, were the target's own."""
        if not (name and (model := self.models.get(name))):
            return self
        return replace(
            self,
            **{field: getattr(model, field) for field in ModelFacts.__struct_fields__},
            target=replace(self.target, model=name, **asdict(model.limits)),
            calibration=self.calibration.of_models.get(name, Calibration()),
            inferred=self.inferred and self.inferred.of_models.get(name, Inferred()),
            models={},
        )

    def left_out(self, part: str) -> str | None:
        """Says why `check` did not run a part to its end."""
        return self.audit.left_out.get(part) if self.audit else None

    def by_model(self) -> dict[str | None, Self]:
        return {name: self.of_model(name) for name in (None, *self.models)}

    def api(self, endpoint: str | None) -> Api:
        """Returns what is known of an API, as a recipe names it."""
        if endpoint:
            return self.other_apis.get(endpoint, Api())
        return Api(None, self.rejected_fields, self.padding, self.padding_proven, self.served_models)

    def api_name(self, endpoint: str | None) -> str:
        return endpoint or self.target.dialect

    def tools_on(self, endpoint: str | None) -> ToolUse:
        return self.tool_use.get(self.api_name(endpoint), ToolUse())

    @property
    def endpoints(self) -> list[str | None]:
        """The APIs that the target serves to this run, as recipes name them."""
        return [None, *(name for name, api in self.other_apis.items() if not api.unserved)]


class Manifest(FactsAndSettings, frozen=True, kw_only=True):
    """Adds how far the run has come. These types extend one another so that `run.json` is one flat object."""

    ended_at: datetime | None = None
    stopped: str | None = None  # why the run was cut short
    requests: int | None = None  # how many rows it had when it ended
    gaps: list[Gap] = []
    held_back_s: float = 0.0  # the longest that a driver's closed loop waited for the collector, in all
