"""The commands, as functions."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import fspath
from typing import Any, ParamSpec, TypeVar

import msgspec

from firedamp.api.keywords import Named, chosen, given, positive, read_options, share
from firedamp.commands.capacity.command import CapacityResult, find_capacity
from firedamp.commands.conclusion import Result
from firedamp.commands.hunt.command import run_hunt
from firedamp.commands.hunt.from_run import shrink_finding
from firedamp.commands.locust.command import run_locust
from firedamp.commands.resume import resume
from firedamp.commands.run import plan_lines, run_new
from firedamp.commands.watch.command import Watched, run_watch
from firedamp.experiments.check_parts import part_names
from firedamp.judge.compare import comparison as comparing
from firedamp.record.capacity import Capacity
from firedamp.record.comparison import Comparison
from firedamp.record.folder import RunFolder
from firedamp.record.hunt import Hunt
from firedamp.record.search_folder import SearchFolder
from firedamp.record.store import Location, locate, on_disk
from firedamp.record.summary import Summary
from firedamp.report.curve_csv import write_curves
from firedamp.report.html.comparison import write_comparison
from firedamp.report.stored import judge_folder, judge_search, read_entry
from firedamp.runner.options import Options
from firedamp.spec import units
from firedamp.spec.command_options import LocustOptions, Search, WatchOptions
from firedamp.spec.errors import InputError
from firedamp.spec.objectives import Objective
from firedamp.spec.overrides import Overrides
from firedamp.spec.plugin_loader import Names, load_plugins

T = TypeVar("T")
P = ParamSpec("P")


def _command(do: Callable[[Options], T], read: Callable[P, Options], name: str, doc: str) -> Callable[P, T]:
    def command(*args: P.args, **keywords: P.kwargs) -> T:
        return do(read(*args, **keywords))

    command.__name__ = command.__qualname__ = name
    command.__doc__ = f"{doc} Each keyword is the flag of that name. Bad input raises InputError."
    command.__signature__ = inspect.signature(read).replace(return_annotation=do.__annotations__["return"])  # type: ignore[attr-defined]
    return command


def _run(options: Options) -> Result:
    return resume(options, "run") if options.resume else run_new(options)


run = _command(_run, read_options, "run", "`firedamp run`: returns the summary and the run folder.")
plan = _command(plan_lines, read_options, "plan", "`firedamp plan`: returns what a run would send and break, as lines.")


def _shapes_traffic(options: Options) -> bool:
    return msgspec.structs.replace(options.overrides, deadline_s=None, sharing=None, objective=None) != Overrides()


def check(
    target: Named = "lab",
    *,
    replicas: int | None = None,
    into_edge: bool = False,
    only: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    keep_going: bool = False,
    duration: float | str | None = None,
    **flags: Any,
) -> Result:
    """`firedamp check`: returns the summary and the run folder. Other keywords are as for `run`."""
    options = read_options(target=target, **flags)
    if options.scenario or options.chaos or _shapes_traffic(options):
        raise InputError("check makes its own traffic, so it takes no scenario, plan, pace or length")
    options = replace(
        options,
        audit=True,
        replicas=positive("replicas", units.scaled_count, replicas),
        into_edge=into_edge,
        only=chosen("only", only, part_names()),
        skip=chosen("skip", skip, part_names()),
        keep_going=keep_going,
        within_s=positive("duration", units.duration_s, duration),
    )
    if both := [name for name in options.only if name in options.skip]:
        raise InputError(f"{both[0]} is in both --only and --skip")
    return run_new(options)


def hunt(
    scenario: Named | None = None,
    *,
    duration: float | str | None = None,
    per_finding: float | str | None = None,
    max_findings: int | str | None = None,
    **flags: Any,
) -> Result:
    """`firedamp hunt`: returns the summary and the run folder. Other keywords are as for `run`."""
    options = read_options(scenario, **flags)
    if _shapes_traffic(options):
        raise InputError("hunt makes its own traffic, so it takes no pace, length, trace or corpus")
    settings = given(
        duration_s=positive("duration", units.duration_s, duration),
        per_finding_s=positive("per-finding", units.duration_s, per_finding),
        max_findings=positive("max-findings", units.scaled_count, max_findings),
    )
    options = replace(options, hunt=Hunt(**settings) if settings or not options.resume else None)
    return resume(options, "hunt") if options.resume else run_hunt(options)


def shrink(
    run: Named | Location,
    request: str,
    *,
    target: Named | None = None,
    per_finding: float | str | None = None,
    **flags: Any,
) -> Result:
    """`firedamp repro --shrink`: returns the summary and the folder of the replays. Keywords are as for `run`."""
    settings = given(per_finding_s=positive("per-finding", units.duration_s, per_finding))
    return shrink_finding(
        locate(run),
        request,
        fspath(target) if target else None,
        Hunt(duration_s=0.0, **settings),
        read_options(**flags),
    )


def capacity(
    scenario: Named | None = None,
    *,
    rate: float | str | None = None,
    duration: float | str | None = None,
    warm_up: float | str | None = None,
    precision: float | str | None = None,
    max_rate: float | str | None = None,
    concurrency: int | str | None = None,
    max_concurrency: int | str | None = None,
    max_steps: int | str | None = None,
    curve: bool = False,
    gpus: int | str | None = None,
    gpu_price: float | str | None = None,
    first_token: float | str | None = None,
    first_answer: float | str | None = None,
    between_tokens: float | str | None = None,
    longest_gap: float | str | None = None,
    total: float | str | None = None,
    met_by: float | str | None = None,
    useful_share: float | str | None = None,
    **flags: Any,
) -> CapacityResult:
    """`firedamp capacity`: returns the result and the search's folder. Other keywords are as for `run`."""
    options = read_options(scenario, **flags)
    if options.overrides.requests or options.overrides.speed:
        raise InputError("capacity sets its own pace, so it takes no requests or speed")
    if (is_closed := curve or (concurrency, max_concurrency) != (None, None)) and (rate, max_rate) != (None, None):
        raise InputError("give rates, or for --curve or a scenario with sessions their concurrency, not both")
    gpu_count, price = positive("gpus", units.scaled_count, gpus), positive("gpu-price", units.money, gpu_price)
    options = replace(options, gpus=gpu_count, gpu_price=price)
    search = given(
        counts_sessions=is_closed and not curve,
        draws_curve=curve,
        first_rate=positive("rate", units.rate_per_s, rate) or positive("concurrency", units.scaled_count, concurrency),
        step_s=positive("duration", units.duration_s, duration),
        warm_up_s=positive("warm-up", units.duration_s, warm_up),
        precision=share("precision", precision),
        max_rate=positive("max-rate", units.rate_per_s, max_rate)
        or positive("max-concurrency", units.scaled_count, max_concurrency),
        max_steps=positive("max-steps", units.scaled_count, max_steps),
    )
    times = given(
        first_token_s=positive("first-token", units.duration_s, first_token),
        first_answer_s=positive("first-answer", units.duration_s, first_answer),
        between_tokens_s=positive("between-tokens", units.duration_s, between_tokens),
        longest_gap_s=positive("longest-gap", units.duration_s, longest_gap),
        total_s=positive("total", units.duration_s, total),
    )
    if met_by is not None and not times:
        raise InputError("--met-by goes with a time, such as --first-token")
    stated = times | given(met_by=share("met-by", met_by), useful_share=share("useful-share", useful_share))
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
    options = replace(read_options(scenario or "watch", **flags), ray="off", live=True)
    overrides = options.overrides
    if options.chaos or options.max_total_tokens or overrides.requests or overrides.concurrency or overrides.trace:
        raise InputError("watch takes no plan, trace, requests, concurrency or total of tokens; see --tokens-per-hour")
    if options.load_only:
        raise InputError("watch is there to verify answers, so it takes no --load-only")
    watch_options = given(
        duration_s=positive("duration", units.duration_s, duration),
        tokens_per_hour=positive("tokens-per-hour", units.tokens, tokens_per_hour),
        rotate_s=positive("rotate", units.duration_s, rotate),
        keep=positive("keep", units.scaled_count, keep),
        long_every_s=positive("long-every", units.duration_s, long_every),
        read_every_s=positive("read-every", units.duration_s, read_every),
    )
    return run_watch(options, WatchOptions(**watch_options))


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
    same = given(
        concurrency=positive("users", units.scaled_count, users),
        duration=positive("run-time", units.duration_s, run_time),
    )
    locust_options = given(
        spawn_rate=positive("spawn-rate", units.rate_per_s, spawn_rate), web_host=web_host, web_port=web_port
    )
    return run_locust(read_options(scenario, **flags | same), LocustOptions(headless=headless, **locust_options))


def compare(
    *runs: Named | Location,
    max_regression: float | str | None = None,
    html: Named | None = None,
    csv: Named | None = None,
    plugins: Names = None,
) -> Comparison:
    """`firedamp compare`: sets runs and capacity searches against the first. It changes no folder."""
    load_plugins(plugins)
    allowed = share("max-regression", max_regression)
    if len(runs) < 2:
        raise InputError("compare takes two runs or more, the baseline first")
    comparison = comparing.compare([read_entry(locate(run)) for run in runs], allowed)
    if csv:
        write_curves(on_disk(csv, "--csv"), comparison)
    if html:
        write_comparison(on_disk(html, "--html"), comparison)
    return comparison


def rejudge(run: Named | Location, *, with_answers: bool = False, plugins: Names = None) -> Summary | Capacity:
    """`firedamp report`: judges a run folder or a capacity search again, and rewrites its result."""
    load_plugins(plugins)
    search = SearchFolder(locate(run))
    if search.exists():
        return judge_search(search, with_answers=with_answers)
    return judge_folder(RunFolder(locate(run)), with_answers=with_answers)
