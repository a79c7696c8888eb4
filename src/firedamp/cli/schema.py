"""Defines the `firedamp schema` command."""

from typing import Annotated, Literal

import typer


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
