"""The commands, as functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args

import msgspec

from firedamp.conduct.capacity import CapacityResult, find_capacity
from firedamp.conduct.locust import hold_session
from firedamp.conduct.options import Confirm, Options
from firedamp.conduct.run import Result, conduct, foresee
from firedamp.conduct.watch import Watched, keep_watch
from firedamp.judge import compare as comparing
from firedamp.record.capacity import Capacity, SearchFolder
from firedamp.record.comparison import Comparison
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import KeepAnswers
from firedamp.record.summary import Summary
from firedamp.report.exporter import address_of
from firedamp.report.html.comparison import write_comparison
from firedamp.report.progress import Watcher
from firedamp.report.stored import judge_folder, judge_search, read_entry
from firedamp.spec import units
from firedamp.spec.errors import InputError, suggestion
from firedamp.spec.objectives import Objective
from firedamp.spec.overrides import Overrides
from firedamp.spec.scenario import Sharing
from firedamp.spec.search import Search
from firedamp.spec.swarm import Swarm
from firedamp.spec.target import groups_by as read_groups_by
from firedamp.spec.vigil import Vigil

__all__ = [
    "Capacity",
    "CapacityResult",
    "Comparison",
    "InputError",
    "Result",
    "Summary",
    "capacity",
    "check",
    "compare",
    "locust",
    "plan",
    "rejudge",
    "run",
    "watch",
]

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
        labels=_labels(label or {}),
        metrics=_positive("metrics", address_of, metrics),
        grafana=grafana,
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


def capacity(
    scenario: Named | None = None,
    *,
    rate: float | str | None = None,
    duration: float | str | None = None,
    warm_up: float | str | None = None,
    precision: float | str | None = None,
    max_rate: float | str | None = None,
    max_steps: int | str | None = None,
    first_token: float | str | None = None,
    between_tokens: float | str | None = None,
    total: float | str | None = None,
    met_by: float | str | None = None,
    useful_share: float | str | None = None,
    **flags: Any,
) -> CapacityResult:
    """`firedamp capacity`: returns the result and the search's folder. Other keywords are as for `run`."""
    options = _options(scenario, **flags)
    if options.overrides.requests or options.overrides.concurrency or options.overrides.speed:
        raise InputError("capacity sets its own pace, so it takes no requests, concurrency or speed")
    search = _given(
        first_rate=_positive("rate", units.rate_per_s, rate),
        step_s=_positive("duration", units.duration_s, duration),
        warm_up_s=_positive("warm-up", units.duration_s, warm_up),
        precision=_share("precision", precision),
        max_rate=_positive("max-rate", units.rate_per_s, max_rate),
        max_steps=_positive("max-steps", units.count, max_steps),
    )
    times = _given(
        first_token_s=_positive("first-token", units.duration_s, first_token),
        between_tokens_s=_positive("between-tokens", units.duration_s, between_tokens),
        total_s=_positive("total", units.duration_s, total),
    )
    if met_by is not None and not times:
        raise InputError("--met-by goes with --first-token, --between-tokens or --total")
    stated = times | _given(met_by=_share("met-by", met_by), useful_share=_share("useful-share", useful_share))
    overrides = msgspec.structs.replace(options.overrides, objective=Objective(**stated) if stated else None)
    return find_capacity(replace(options, overrides=overrides), Search(**search))


def watch(
    scenario: Named | None = None,
    *,
    duration: float | str | None = None,
    tokens_per_hour: int | str | None = None,
    rotate: float | str | None = None,
    keep: int | str | None = None,
    long_every: float | str | None = None,
    read_every: float | str | None = None,
    **flags: Any,
) -> Watched:
    """`firedamp watch`: returns once `duration` is over, or on a signal. Other keywords are as for `run`."""
    options = replace(_options(scenario or "watch", **flags), ray="off", live=True)
    overrides = options.overrides
    if options.chaos or options.max_total_tokens or overrides.requests or overrides.concurrency or overrides.trace:
        raise InputError("watch takes no plan, trace, requests, concurrency or total of tokens; see --tokens-per-hour")
    vigil = _given(
        duration_s=_positive("duration", units.duration_s, duration),
        tokens_per_hour=_positive("tokens-per-hour", units.tokens, tokens_per_hour),
        rotate_s=_positive("rotate", units.duration_s, rotate),
        keep=_positive("keep", units.count, keep),
        long_every_s=_positive("long-every", units.duration_s, long_every),
        read_every_s=_positive("read-every", units.duration_s, read_every),
    )
    return keep_watch(options, Vigil(**vigil))


def locust(
    scenario: Named | None = None,
    *,
    headless: bool = False,
    users: int | str | None = None,
    spawn_rate: float | str | None = None,
    run_time: float | str | None = None,
    web_host: str | None = None,
    web_port: int | None = None,
    **flags: Any,
) -> Result:
    """`firedamp locust`: returns the summary and the run folder. Other keywords are as for `run`."""
    same = _given(
        concurrency=_positive("users", units.count, users), duration=_positive("run-time", units.duration_s, run_time)
    )
    swarm = _given(
        spawn_rate=_positive("spawn-rate", units.rate_per_s, spawn_rate), web_host=web_host, web_port=web_port
    )
    return hold_session(_options(scenario, **flags | same), Swarm(headless=headless, **swarm))


def compare(*runs: Named, max_regression: float | str | None = None, html: Named | None = None) -> Comparison:
    """`firedamp compare`: sets runs and capacity searches against the first. It changes no folder."""
    allowed = _share("max-regression", max_regression)
    if len(runs) < 2:
        raise InputError("compare takes two runs or more, the baseline first")
    comparison = comparing.compare([read_entry(Path(run)) for run in runs], allowed)
    if html:
        write_comparison(Path(html), comparison)
    return comparison


def rejudge(run: Named, *, with_answers: bool = False) -> Summary | Capacity:
    """`firedamp report`: judges a run folder or a capacity search again, and rewrites its result."""
    search = SearchFolder(Path(run))
    if search.result.exists():
        return judge_search(search, with_answers=with_answers)
    return judge_folder(RunFolder(Path(run)), with_answers=with_answers)


def _labels(given: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {str(name): str(value) for name, value in given.items()}
    pairs = [text.partition("=") for text in ([given] if isinstance(given, str) else given)]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise InputError("--label: write it like NAME=VALUE")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _share(flag: str, given: object) -> float | None:
    if (value := _positive(flag, units.share, given)) and value > 1:
        raise InputError(f"--{flag} can be at most 100%; write it like 10% or 0.1")
    return value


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
