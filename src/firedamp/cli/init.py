"""`firedamp init`."""

from pathlib import Path
from typing import Annotated

import typer

from firedamp.cli.flags import ApiKeyEnv, ContextTokens, Model, PoolTokens
from firedamp.spec.errors import InputError
from firedamp.spec.text import plain


def init(
    named: Annotated[
        str | None, typer.Argument(metavar="[TARGET]", help="A URL, a target file, or lab (the default).")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option("--target", metavar="TARGET", help="The same as the argument.", rich_help_panel="Target"),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the files.")] = Path(),
    model: Model = None,
    api_key_env: ApiKeyEnv = None,
    context_tokens: ContextTokens = None,
    pool_tokens: PoolTokens = None,
) -> None:
    """Write a commented target.yaml and scenario.yaml from what a target says of itself. It sends no prompt.

    Example: firedamp init http://localhost:8000 --api-key-env KEY_A --api-key-env KEY_B
    """
    from firedamp.api.keywords import read_options
    from firedamp.commands.init import write_files
    from firedamp.record.store import on_disk

    out = on_disk(out, "--out")
    if named and target and named != target:
        raise InputError("give the target once: as the argument, or by --target")
    options = read_options(
        target=named or target or "lab",
        model=model,
        api_key_env=api_key_env,
        context_tokens=context_tokens,
        pool_tokens=pool_tokens,
    )
    for line in write_files(options, out):
        typer.echo(plain(line))
