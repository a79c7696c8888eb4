"""Declares the flags that commands share, and gives a command its flags.

Each flag reaches `firedamp.api` as the keyword of the same name. Sizes and times stay text until then.
"""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Annotated, Any, NamedTuple

import typer

from firedamp.record.manifest import KeepAnswers
from firedamp.spec.scenario import Sharing

Command = Callable[..., None]


class Flag(NamedTuple):
    """One flag or argument of a command."""

    name: str  # of the keyword
    spellings: list[str]  # none for an argument
    kind: Any
    default: object
    settings: dict[str, Any]  # for Typer

    def parameter(self, heading: str) -> Parameter:
        declare: Any = typer.Option if self.spellings else typer.Argument
        info = declare(*self.spellings, rich_help_panel=heading, **self.settings)
        annotation = Annotated[self.kind, info]  # type: ignore[name-defined]
        return Parameter(self.name, Parameter.KEYWORD_ONLY, default=self.default, annotation=annotation)


def flag(usage: str, words: str, kind: Any = str, default: object = None, **settings: Any) -> Flag:
    """Declares a flag as the help shows it: `--rate R` takes a value, `--yes -y` none, and `TARGET` is an argument."""
    spellings = [word for word in usage.split() if word.startswith("-")]
    name = usage.split()[0].strip("-").replace("-", "_").lower()
    if metavar := " ".join(usage.split()[len(spellings) :]):
        return Flag(name, spellings, kind | None, default, {"metavar": metavar, "help": words, **settings})
    return Flag(name, spellings, bool, False, {"help": words, **settings})


_PLUGIN = flag("--plugin FILE_OR_MODULE", "Load this plug-in. Repeatable.", list[str])._replace(name="plugins")
Plugins = Annotated[list[str] | None, typer.Option(*_PLUGIN.spellings, **_PLUGIN.settings)]  # for report and compare

# By heading in the help. A line added here reaches run, plan, check, hunt, capacity, watch and locust.
SHARED = {
    "Arguments": [flag("SCENARIO", "A scenario file, or a shipped one like smoke or soak.")],
    "Target": [
        flag("--target TARGET", "A URL, a target file, lab or lab:DEFECT.", default="lab"),
        flag("--model NAME", "The model to ask for. Needed if the target lists several."),
        flag("--api-key-env NAME", "A variable that holds a key. Repeat it for each tenant.", list[str]),
        flag("--context-tokens N", "The context, if it isn't discovered."),
        flag("--pool-tokens N", "The prefill KV pool, if it isn't discovered."),
        flag("--groups-by HOW", "How the target is told a sharing group: credential, cache_salt or header:NAME."),
        flag("--new-connections", "Open a connection for each request of the workload too."),
    ],
    "Traffic": [
        flag("--chaos PLAN", "A fault plan's file, or its name."),
        flag("--requests N", "How many requests the workload has."),
        flag("--duration D", "Scale phases and faults to this, like 90s."),
        flag("--concurrency C", "Keep this many requests open."),
        flag("--rate R", "Send this many requests a second, however slow the answers."),
        flag("--prompt-tokens N", "The prompts' length, like 4096, 128k or '90% of context'."),
        flag("--output-tokens N", "The answers' length. 32 or more leaves room for the ticket."),
        flag("--trace FILE", "Replay this trace, or this folder of Weka sessions, as the workload."),
        flag("--speed X", "Replay the trace this many times as fast."),
        flag("--corpus PATH", "Fill prompts with the text of this file or folder."),
        flag("--seed N", "Repeats a schedule and its lengths.", int, min=0, max=2**63 - 1),
        flag("--ray local|off|ADDRESS", "Where the drivers run.", default="local"),
        flag("--workers N", "How many drivers, up to 1,000.", int, min=1, max=1000),
    ],
    "Judgement": [
        flag("--sharing SCOPE", "Who may share cached state: user, team, org or everyone.", Sharing),
        flag("--deadline D", "One deadline for every request."),
        flag("--useful-share SHARE", "The least share of useful answers, in place of the default limits."),
        flag("--no-floor", "Skip calibration, and the too_fast check."),
        flag("--floor-from RUN", "Reuse that run's calibration."),
        flag("--reference RUN", "Fail if answers are wrong more often than in that trusted run."),
        flag("--strict", "Fail on warnings about the service too."),
        flag("--load-only", "For simulators and dummy weights: count every complete answer, and verify none."),
        _PLUGIN,
    ],
    "Outputs": [
        flag("--out DIR", "The run folder: a path, or s3://BUCKET/PREFIX.", show_default="under runs/"),
        flag("--resume RUN", "Carry on a run that was stopped or killed."),
        flag("--label NAME=VALUE", "What was tested, for the report. Repeatable.", list[str]),
        flag("--metrics [HOST:]PORT", "Serve /metrics; on loopback, with no host."),
        flag("--grafana URL", "Annotate faults and findings there, with $GRAFANA_TOKEN."),
    ],
    "Safety": [
        flag("--max-total-tokens N", "Stop before sending more than this."),
        flag("--keep-answers all|flagged|none", "Whose text is stored.", KeepAnswers, show_default="flagged"),
        flag("--live", "Real users are on the target: send nothing hazardous, and keep no text."),
        flag("--yes -y", "Don't ask for consent."),
    ],
}
_SHARED_NAMES = {each.name for group in SHARED.values() for each in group}


def takes(*, only: str | None = None, without: str = "", **own: Sequence[Flag]) -> Callable[[Command], Command]:
    """Gives a command the shared flags and its own, which it receives as keywords.

    `only` and `without` choose among the shared flags, by keyword. The command's own are listed by heading, and one
    replaces a shared flag of the same name.
    """
    chosen = _SHARED_NAMES if only is None else set(only.split())
    if unknown := {*chosen, *without.split()} - _SHARED_NAMES:
        raise ValueError(f"no shared flag is named {unknown}")
    wanted = chosen - set(without.split()) - {each.name for group in own.values() for each in group}
    groups = {heading: own[heading] for heading in own if heading not in SHARED} | {
        heading: [*(each for each in group if each.name in wanted), *own.get(heading, ())]
        for heading, group in SHARED.items()
    }
    parameters = [each.parameter(heading) for heading, group in groups.items() for each in group]

    def give(command: Command) -> Command:
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return give
