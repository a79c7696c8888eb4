"""`firedamp init`."""

from pathlib import Path
from typing import Annotated

import typer

from firedamp.cli.flags import ApiKeyEnv, ContextTokens, Model, PoolTokens
from firedamp.report.text import plain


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
    from firedamp.conduct.init import read_flags, write_files
    from firedamp.record.store import on_disk

    out = on_disk(out, "--out")
    for line in write_files(read_flags(named, target, model, api_key_env or [], context_tokens, pool_tokens), out):
        typer.echo(plain(line))
