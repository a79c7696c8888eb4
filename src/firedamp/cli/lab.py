"""`firedamp lab`."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from firedamp.spec import units
from firedamp.spec.errors import InputError, StartError


def _typed(read: Callable[[str], float], **keywords: Any) -> Any:
    """An option that is read as it would be in a file. The lab's settings check its range."""

    def parse(typed: object) -> float:
        with contextlib.suppress(ValueError):
            return int(str(typed))
        try:
            return read(str(typed))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return Option(parser=parse, metavar="N", **keywords)


def lab(
    port: Annotated[int, Option(help="The router's port, or with --role this node's; 0 picks a free one.")] = 8000,
    defect: Annotated[list[str] | None, Option(metavar="NAME", help="Switch a defect on. Repeatable.")] = None,
    context_tokens: Annotated[int, _typed(units.tokens, help="The advertised context.")] = 1_048_576,
    pool_tokens: Annotated[
        list[int] | None,
        _typed(units.tokens, help="The prefill pool; repeat for one per node.", show_default="65% of the context"),
    ] = None,
    decode_pool_tokens: Annotated[
        int | None, _typed(units.tokens, help="The decode pool.", show_default="1.125 x the context")
    ] = None,
    host_tier_tokens: Annotated[
        int | None,
        _typed(
            units.tokens,
            help="The cache's second tier on each prefill node.",
            show_default="1/32 of the pool, or 4 x with tier-loses-salt",
        ),
    ] = None,
    no_prefix_cache: Annotated[bool, Option("--no-prefix-cache", help="Reuse nothing between requests.")] = False,
    prefill_nodes: Annotated[int | None, Option(help="How many prefill nodes.", show_default="2")] = None,
    decode_nodes: Annotated[int | None, Option(help="How many decode nodes.", show_default="2")] = None,
    prefill_tokens_per_s: Annotated[
        float, _typed(units.number, help="A prefill node's speed on short prompts.")
    ] = 250_000,
    token_s: Annotated[float, Option(help="Seconds for each output token.")] = 0.004,
    max_queued: Annotated[
        int, _typed(units.scaled_count, help="Requests that may wait at a node before it answers 503.")
    ] = 32,
    reasoning_tokens: Annotated[int, _typed(units.tokens, help="Tokens of reasoning before each answer.")] = 0,
    start_delay: Annotated[float, Option(help="Seconds that a restarted node takes before it serves.")] = 0,
    keys: Annotated[int, Option(help="Require one of this many random API keys, kept in the state folder.")] = 0,
    hide_pool: Annotated[bool, Option("--hide-pool", help="Give the size of no pool away.")] = False,
    wipe_pages: Annotated[bool, Option("--wipe-pages", help="Zero each page when it is freed.")] = False,
    refuse_in_stream: Annotated[
        bool, Option("--refuse-in-stream", help="Refuse a streamed prompt that is too long inside a 200.")
    ] = False,
    seed: Annotated[int, Option(help="Decides which prompts the model gets wrong.")] = 0,
    ledger: Annotated[
        Path | None, Option(metavar="FILE", help="List here the requests that read pages not written for them.")
    ] = None,
    folder: Annotated[
        Path | None, Option("--dir", metavar="DIR", help="The state folder.", show_default="a temporary one")
    ] = None,
    parent: Annotated[int | None, Option(metavar="PID", help="Exit when this process is gone.")] = None,
    role: Annotated[
        Literal["router", "prefill", "decode"] | None, Option(help="Run this one node in this process, as in a pod.")
    ] = None,
    host: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="With --role, the IP address to bind and be reached at.", show_default="127.0.0.1"
        ),
    ] = None,
    router: Annotated[
        str | None, Option(metavar="URL", help="With --role prefill or decode, the router to register with.")
    ] = None,
) -> None:
    """Serve a simulated prefill/decode engine on loopback. Prints its URL, then the path of its target file.

    With --role, serve one of its nodes on --host, and print only that node's URL.

    Example: firedamp lab --defect stale-pages --context-tokens 65536
    """
    from firedamp.lab.addresses import HOST
    from firedamp.lab.settings import LabError, LabStartError, Settings

    if role is None:
        _refuse({"--host": host, "--router": router}, "needs --role: the whole lab listens on loopback only")
    else:
        counts = {"--prefill-nodes": prefill_nodes, "--decode-nodes": decode_nodes}
        _refuse(counts, "does not go with --role, which runs one node; start a process for each")
        _refuse({"--dir": folder}, "does not go with --role: such a node has no state folder")
    try:
        settings = Settings(
            port=port,
            defects=defect or [],
            context_tokens=context_tokens,
            pool_tokens=pool_tokens or [],
            decode_pool_tokens=decode_pool_tokens,
            host_tier_tokens=host_tier_tokens,
            prefix_cache=not no_prefix_cache,
            prefill_nodes=2 if prefill_nodes is None else prefill_nodes,
            decode_nodes=2 if decode_nodes is None else decode_nodes,
            prefill_tokens_per_s=prefill_tokens_per_s,
            token_s=token_s,
            max_queued=max_queued,
            reasoning_tokens=reasoning_tokens,
            start_delay_s=start_delay,
            keys=keys,
            hide_pool=hide_pool,
            wipe_pages=wipe_pages,
            refuse_in_stream=refuse_in_stream,
            seed=seed,
            ledger=str(ledger.absolute()) if ledger else None,
            role=role,
            host=HOST if host is None else host,
            router_url=router,
        )
        if role is None:
            from firedamp.lab import supervisor

            supervisor.run(settings, folder=folder, parent_pid=parent, announce=typer.echo)
        else:
            from firedamp.lab import standalone

            standalone.run(settings, parent_pid=parent, announce=typer.echo)
    except LabError as error:
        raise InputError(str(error)) from None
    except LabStartError as error:
        raise StartError(str(error)) from None


def _refuse(value_by_flag: Mapping[str, object], why: str) -> None:
    for flag, value in value_by_flag.items():
        if value is not None:
            raise InputError(f"{flag} {why}")
