"""Defines the commands that get a new user started: `demo`, `init` and `schema`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from firedamp.cli.flags import flag, takes
from firedamp.spec.errors import InputError
from firedamp.spec.text import plain


@takes(only="ray", Outputs=[flag("--out DIR", "Where its two run folders go.")])
def demo(out: str | None, ray: str) -> None:
    """Catch a cross-tenant leak on a simulated engine, then pass the fixed one. Needs no GPU.

    Example: firedamp demo
    """
    from firedamp.commands.demo import run_demo
    from firedamp.record.store import locate

    raise typer.Exit(run_demo(locate(out) if out else None, ray))


@takes(
    only="model api_key_env context_tokens pool_tokens",
    Arguments=[flag("TARGET", "A URL, a target file, or lab.", show_default="lab")._replace(name="named")],
    Target=[flag("--target TARGET", "The same as the argument.")],
    Outputs=[flag("--out DIR", "Where to write the files.", Path, default=Path(), show_default="this folder")],
)
def init(named: str | None, target: str | None, out: Path, **flags: Any) -> None:
    """Write a commented target.yaml and scenario.yaml from what a target says of itself. It sends no prompt.

    Example: firedamp init http://localhost:8000 --api-key-env KEY_A --api-key-env KEY_B
    """
    from firedamp.api.keywords import read_options
    from firedamp.commands.init import write_files
    from firedamp.record.store import on_disk

    out = on_disk(out, "--out")
    if named and target and named != target:
        raise InputError("give the target once: as the argument, or by --target")
    options = read_options(target=named or target or "lab", **flags)
    for line in write_files(options, out):
        typer.echo(plain(line))


def schema(
    kind: Annotated[
        Literal["target", "scenario", "plan"], typer.Argument(help="The kind of file: target, scenario or plan.")
    ],
) -> None:
    """Print a kind of file's JSON Schema, with which an editor completes and checks its keys.

    Example: firedamp schema scenario > scenario.schema.json
    """
    from firedamp.spec.schemas import as_json

    typer.echo(as_json(kind))
