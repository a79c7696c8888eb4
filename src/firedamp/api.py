"""The commands, as functions."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args

from firedamp.conduct.options import Confirm, Options
from firedamp.conduct.run import Result, conduct, foresee
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import KeepAnswers
from firedamp.record.summary import Summary
from firedamp.report.progress import Watcher
from firedamp.report.stored import judge_folder
from firedamp.spec import units
from firedamp.spec.errors import InputError, suggestion
from firedamp.spec.overrides import Overrides
from firedamp.spec.scenario import Sharing
from firedamp.spec.target import groups_by as read_groups_by

__all__ = ["InputError", "Result", "Summary", "check", "plan", "rejudge", "run"]

T = TypeVar("T")
P = ParamSpec("P")
Named = str | PathLike[str]


def _options(
    scenario: Named | None = None,
    *,
    target: Named = "lab",
    model: str | None = None,
    api_key_env: str | Sequence[str] | None = None,
    context_tokens: int | str | None = None,
    pool_tokens: int | str | None = None,
    chaos: Named | None = None,
    requests: int | None = None,
    duration: float | str | None = None,
    concurrency: int | None = None,
    rate: float | str | None = None,
    prompt_tokens: int | str | None = None,
    output_tokens: int | str | None = None,
    trace: Named | None = None,
    speed: float | str | None = None,
    seed: int | None = None,
    ray: str = "local",
    workers: int | None = None,
    sharing: Sharing | None = None,
    groups_by: str | None = None,
    deadline: float | str | None = None,
    no_floor: bool = False,
    floor_from: Named | None = None,
    strict: bool = False,
    out: Named | None = None,
    max_total_tokens: int | str | None = None,
    keep_answers: KeepAnswers | None = None,
    live: bool = False,
    yes: bool = False,
    watcher: Watcher | None = None,
    confirm: Confirm | None = None,
) -> Options:
    for name, choice, choices in ("sharing", sharing, Sharing), ("keep-answers", keep_answers, KeepAnswers):
        if choice is not None and choice not in get_args(choices):
            raise InputError(f"--{name}: {suggestion(choice, get_args(choices))}")
    return Options(
        scenario=fspath(scenario) if scenario else None,
        target=fspath(target),
        chaos=fspath(chaos) if chaos else None,
        overrides=Overrides(
            requests=_positive("requests", units.count, requests),
            duration_s=_positive("duration", units.duration_s, duration),
            concurrency=_positive("concurrency", units.count, concurrency),
            rate=_positive("rate", units.rate_per_s, rate),
            prompt_tokens=_positive("prompt-tokens", units.amount_text, prompt_tokens),
            output_tokens=_positive("output-tokens", units.amount_text, output_tokens),
            deadline_s=_positive("deadline", units.duration_s, deadline),
            sharing=sharing,
            trace=fspath(trace) if trace else None,
            speed=_positive("speed", units.factor, speed),
        ),
        groups_by=_positive("groups-by", read_groups_by, groups_by),
        model=model,
        api_key_env=[api_key_env] if isinstance(api_key_env, str) else api_key_env or (),
        context_tokens=_positive("context-tokens", units.tokens, context_tokens),
        pool_tokens=_positive("pool-tokens", units.tokens, pool_tokens),
        live=live,
        ray=ray,
        workers=_positive("workers", units.count, workers),
        out=Path(out) if out else None,
        seed=seed,
        no_floor=no_floor,
        floor_from=Path(floor_from) if floor_from else None,
        max_total_tokens=_positive("max-total-tokens", units.tokens, max_total_tokens),
        keep_answers=keep_answers,
        strict=strict,
        yes=yes,
        watcher=watcher or Watcher(),
        confirm=confirm,
    )


def _command(do: Callable[[Options], T], read: Callable[P, Options], name: str, doc: str) -> Callable[P, T]:
    def command(*args: P.args, **keywords: P.kwargs) -> T:
        return do(read(*args, **keywords))

    command.__name__ = command.__qualname__ = name
    command.__doc__ = f"{doc} Each keyword is the flag of that name. Bad input raises InputError."
    command.__signature__ = inspect.signature(read).replace(return_annotation=do.__annotations__["return"])  # type: ignore[attr-defined]
    return command


run = _command(conduct, _options, "run", "`firedamp run`: returns the summary and the run folder.")
plan = _command(foresee, _options, "plan", "`firedamp plan`: returns what a run would send and break, as lines.")


def check(target: Named = "lab", *, replicas: int | None = None, into_edge: bool = False, **flags: Any) -> Result:
    """`firedamp check`: returns the summary and the run folder. Other keywords are as for `run`."""
    options = _options(target=target, **flags)
    if (
        options.scenario
        or options.chaos
        or options.overrides != Overrides(deadline_s=options.overrides.deadline_s, sharing=options.overrides.sharing)
    ):
        raise InputError("check makes its own traffic, so it takes no scenario, plan, pace or length")
    return conduct(
        replace(options, audit=True, replicas=_positive("replicas", units.count, replicas), into_edge=into_edge)
    )


def rejudge(run: Named) -> Summary:
    """`firedamp report`: judges a run folder again, and rewrites its summary."""
    return judge_folder(RunFolder(Path(run)))


def _positive(flag: str, read: Callable[[str], T], given: object) -> T | None:
    """A flag's value is read as it would be in a file."""
    if given is None:
        return None
    try:
        value = read(str(given))
    except ValueError as error:
        raise InputError(f"--{flag}: {error}") from None
    if isinstance(value, int | float) and value <= 0:
        raise InputError(f"--{flag} must be above zero")
    return value
