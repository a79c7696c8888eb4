"""Flags that several commands share. Sizes and times stay text here, and `firedamp.api` reads them."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from firedamp.record.manifest import KeepAnswers
from firedamp.spec.scenario import Sharing


def _option(*names: str, panel: str, **keywords: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, **keywords)


ScenarioName = Annotated[
    str | None, typer.Argument(metavar="[SCENARIO]", help="A scenario file, or a shipped one like smoke or soak.")
]

TargetName = Annotated[str, _option(panel="Target", metavar="TARGET", help="A URL, a target file, lab or lab:DEFECT.")]
Model = Annotated[str | None, _option(panel="Target", metavar="NAME", help="Needed if the target lists several.")]
ApiKeyEnv = Annotated[
    list[str] | None,
    _option(panel="Target", metavar="NAME", help="A variable that holds a key. Repeat it for each tenant."),
]
ContextTokens = Annotated[str | None, _option(panel="Target", metavar="N", help="The context, if it isn't discovered.")]
PoolTokens = Annotated[
    str | None, _option(panel="Target", metavar="N", help="The prefill KV pool, if it isn't discovered.")
]

Chaos = Annotated[str | None, _option(panel="Traffic", metavar="PLAN", help="A fault plan's file, or its name.")]
Requests = Annotated[str | None, _option(panel="Traffic", metavar="N", help="How many requests the workload has.")]
Duration = Annotated[
    str | None, _option(panel="Traffic", metavar="D", help="Scale phases and faults to this, like 90s.")
]
Concurrency = Annotated[str | None, _option(panel="Traffic", metavar="C", help="Keep this many requests open.")]
Rate = Annotated[str | None, _option(panel="Traffic", metavar="R", help="Send this many a second, come what may.")]
PromptTokens = Annotated[str | None, _option(panel="Traffic", metavar="N", help="Like 4096, 128k or '90% of context'.")]
OutputTokens = Annotated[
    str | None, _option(panel="Traffic", metavar="N", help="32 or more leaves room for the ticket.")
]
TraceFile = Annotated[
    str | None, _option(panel="Traffic", metavar="FILE", help="Replay this Mooncake or Azure trace as the workload.")
]
Speed = Annotated[str | None, _option(panel="Traffic", metavar="X", help="Replay the trace this many times as fast.")]
Seed = Annotated[
    int | None, _option(panel="Traffic", metavar="N", min=0, max=2**63 - 1, help="Repeats a schedule and its lengths.")
]
Ray = Annotated[str, _option(panel="Traffic", metavar="local|off|ADDRESS", help="Where the drivers run.")]
Workers = Annotated[int | None, _option(panel="Traffic", metavar="N", min=1, max=1000, help="How many drivers.")]

SharingScope = Annotated[Sharing | None, _option(panel="Judgement", help="Who may share cached state.")]
GroupsBy = Annotated[
    str | None,
    _option(panel="Target", metavar="HOW", help="How it is told a group: credential, cache_salt or header:NAME."),
]
Deadline = Annotated[str | None, _option(panel="Judgement", metavar="D", help="One deadline for every request.")]
UsefulShare = Annotated[
    str | None,
    _option(
        panel="Judgement", metavar="SHARE", help="The least share of useful answers, in place of the default limits."
    ),
]
NoFloor = Annotated[bool, _option("--no-floor", panel="Judgement", help="Skip calibration, and the too_fast check.")]
FloorFrom = Annotated[str | None, _option(panel="Judgement", metavar="RUN", help="Reuse that run's calibration.")]
Strict = Annotated[bool, _option("--strict", panel="Judgement", help="Fail on warnings about the service too.")]
Plugins = Annotated[
    list[str] | None,
    _option("--plugin", panel="Judgement", metavar="FILE_OR_MODULE", help="Load this plug-in. Repeatable."),
]
Out = Annotated[
    str | None,
    _option(
        panel="Outputs",
        metavar="DIR",
        help="The run folder: a path, or s3://BUCKET/PREFIX.",
        show_default="under runs/",
    ),
]
Resume = Annotated[
    str | None, _option(panel="Outputs", metavar="RUN", help="Carry on a run that was stopped or killed.")
]

Label = Annotated[
    list[str] | None,
    _option(panel="Outputs", metavar="NAME=VALUE", help="What was tested, for the report. Repeatable."),
]
MetricsAt = Annotated[
    str | None, _option(panel="Outputs", metavar="[HOST:]PORT", help="Serve /metrics; on loopback, with no host.")
]
Grafana = Annotated[
    str | None, _option(panel="Outputs", metavar="URL", help="Annotate faults and findings there, with $GRAFANA_TOKEN.")
]

MaxTotalTokens = Annotated[str | None, _option(panel="Safety", metavar="N", help="Stop before sending more than this.")]
Keep = Annotated[KeepAnswers | None, _option(panel="Safety", help="Whose text is stored.", show_default="flagged")]
Live = Annotated[bool, _option("--live", panel="Safety", help="Real users are on it: nothing hazardous, no text kept.")]
Yes = Annotated[bool, _option("--yes", "-y", panel="Safety", help="Don't ask for consent.")]


def _run_flags(
    scenario: ScenarioName = None,
    target: TargetName = "lab",
    model: Model = None,
    api_key_env: ApiKeyEnv = None,
    context_tokens: ContextTokens = None,
    pool_tokens: PoolTokens = None,
    chaos: Chaos = None,
    requests: Requests = None,
    duration: Duration = None,
    concurrency: Concurrency = None,
    rate: Rate = None,
    prompt_tokens: PromptTokens = None,
    output_tokens: OutputTokens = None,
    trace: TraceFile = None,
    speed: Speed = None,
    seed: Seed = None,
    ray: Ray = "local",
    workers: Workers = None,
    sharing: SharingScope = None,
    groups_by: GroupsBy = None,
    deadline: Deadline = None,
    useful_share: UsefulShare = None,
    no_floor: NoFloor = False,
    floor_from: FloorFrom = None,
    strict: Strict = False,
    plugins: Plugins = None,
    out: Out = None,
    resume: Resume = None,
    label: Label = None,
    metrics: MetricsAt = None,
    grafana: Grafana = None,
    max_total_tokens: MaxTotalTokens = None,
    keep_answers: Keep = None,
    live: Live = False,
    yes: Yes = False,
) -> None:
    """Lends its signature to the commands that take these flags."""


def takes_run_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer then offers the flags of `run`, and the command gets them as keywords for `firedamp.api`."""
    command.__signature__ = inspect.signature(_run_flags)  # type: ignore[attr-defined]
    command.__annotations__ = _run_flags.__annotations__
    return command
