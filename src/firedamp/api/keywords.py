"""Reads the keywords of the commands, each as its flag or a file would be read."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, TypeVar, get_args

from firedamp.record.manifest import KeepAnswers
from firedamp.record.store import Location, locate
from firedamp.report.monitoring.exporter import address_of
from firedamp.report.stored import read_reference
from firedamp.runner.events import Watcher
from firedamp.runner.options import Confirm, Options
from firedamp.spec import units
from firedamp.spec.errors import InputError, suggestion
from firedamp.spec.objectives import Objective
from firedamp.spec.overrides import Overrides
from firedamp.spec.plugin_loader import Names, load_plugins
from firedamp.spec.scenario import Sharing
from firedamp.spec.target import groups_by as read_groups_by

T = TypeVar("T")
Named = str | PathLike[str]


def read_options(
    scenario: Named | None = None,
    *,
    target: Named = "lab",
    model: str | None = None,
    api_key_env: str | Sequence[str] | None = None,
    context_tokens: int | str | None = None,
    pool_tokens: int | str | None = None,
    new_connections: bool = False,
    chaos: Named | None = None,
    requests: int | str | None = None,
    duration: float | str | None = None,
    concurrency: int | str | None = None,
    rate: float | str | None = None,
    prompt_tokens: int | str | None = None,
    output_tokens: int | str | None = None,
    trace: Named | None = None,
    speed: float | str | None = None,
    corpus: Named | None = None,
    seed: int | None = None,
    ray: str = "local",
    workers: int | None = None,
    sharing: Sharing | None = None,
    groups_by: str | None = None,
    deadline: float | str | None = None,
    useful_share: float | str | None = None,
    no_floor: bool = False,
    floor_from: Named | Location | None = None,
    reference: Named | Location | None = None,
    strict: bool = False,
    load_only: bool = False,
    plugins: Names = None,
    out: Named | Location | None = None,
    resume: Named | Location | None = None,
    label: Sequence[str] | Mapping[str, str] | None = None,
    metrics: int | str | None = None,
    grafana: str | None = None,
    max_total_tokens: int | str | None = None,
    keep_answers: KeepAnswers | None = None,
    live: bool = False,
    yes: bool = False,
    watcher: Watcher | None = None,
    confirm: Confirm | None = None,
) -> Options:
    load_plugins(plugins)
    for name, choice, choices in ("sharing", sharing, Sharing), ("keep-answers", keep_answers, KeepAnswers):
        if choice is not None and choice not in get_args(choices):
            raise InputError(f"--{name}: {suggestion(choice, get_args(choices))}")
    return Options(
        scenario=fspath(scenario) if scenario else None,
        target=fspath(target),
        chaos=fspath(chaos) if chaos else None,
        overrides=Overrides(
            requests=positive("requests", units.scaled_count, requests),
            duration_s=positive("duration", units.duration_s, duration),
            concurrency=positive("concurrency", units.scaled_count, concurrency),
            rate=positive("rate", units.rate_per_s, rate),
            prompt_tokens=positive("prompt-tokens", units.amount_text, prompt_tokens),
            output_tokens=positive("output-tokens", units.amount_text, output_tokens),
            deadline_s=positive("deadline", units.duration_s, deadline),
            sharing=sharing,
            trace=fspath(trace) if trace else None,
            speed=positive("speed", units.factor, speed),
            corpus=fspath(corpus) if corpus else None,
            objective=Objective(useful_share=least) if (least := share("useful-share", useful_share)) else None,
        ),
        groups_by=positive("groups-by", read_groups_by, groups_by),
        model=model,
        api_key_env=[api_key_env] if isinstance(api_key_env, str) else api_key_env or (),
        context_tokens=positive("context-tokens", units.tokens, context_tokens),
        pool_tokens=positive("pool-tokens", units.tokens, pool_tokens),
        live=live,
        ray=ray,
        workers=positive("workers", units.scaled_count, workers),
        out=locate(out) if out else None,
        resume=locate(resume) if resume else None,
        labels=_labels(label or {}),
        metrics=positive("metrics", address_of, metrics),
        grafana=grafana,
        seed=seed,
        no_floor=no_floor,
        floor_from=locate(floor_from) if floor_from else None,
        reference=read_reference(locate(reference)) if reference else None,
        max_total_tokens=positive("max-total-tokens", units.tokens, max_total_tokens),
        keep_answers=keep_answers,
        strict=strict,
        load_only=load_only,
        new_connections=new_connections,
        yes=yes,
        watcher=watcher or Watcher(),
        confirm=confirm,
    )


def _labels(typed: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if isinstance(typed, Mapping):
        return {str(name): str(value) for name, value in typed.items()}
    pairs = [text.partition("=") for text in ([typed] if isinstance(typed, str) else typed)]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise InputError("--label: write it like NAME=VALUE")
    return {name.strip(): value.strip() for name, _, value in pairs}


def given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def share(flag: str, typed: object) -> float | None:
    return positive(flag, units.share_of_whole, typed)


def positive(flag: str, read: Callable[[str], T], typed: object) -> T | None:
    """Reads a flag's value as a file's would be read."""
    if typed is None:
        return None
    try:
        value = read(str(typed))
    except ValueError as error:
        raise InputError(f"--{flag}: {error}") from None
    if isinstance(value, int | float) and value <= 0:
        raise InputError(f"--{flag} must be above zero")
    return value


def chosen(flag: str, given: str | Sequence[str] | None, choices: Sequence[str]) -> list[str]:
    """Reads names that may be repeated, or parted by commas or spaces."""
    names = " ".join([given] if isinstance(given, str) else given or ()).replace(",", " ").lower().split()
    if unknown := [name for name in names if name not in choices]:
        raise InputError(f"--{flag} has no part {unknown[0]!r}; {suggestion(unknown[0], choices)}")
    if given and not names:
        raise InputError(f"--{flag} needs the name of a part: {', '.join(choices)}")
    return list(dict.fromkeys(names))
