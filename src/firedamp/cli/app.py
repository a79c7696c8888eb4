"""The `firedamp` command. Commands import what they need when they run, which keeps `--help` quick."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from firedamp.cli.flags import Command
from firedamp.cli.guardian import guardian
from firedamp.cli.heal import heal
from firedamp.cli.help import HelpCommand, HelpGroup
from firedamp.cli.lab import lab
from firedamp.cli.results import compare, grafana, report, repro
from firedamp.cli.starting import demo, init, schema
from firedamp.cli.testing import capacity, check, hunt, locust, plan, run, watch
from firedamp.record.unfinished import Unfinished
from firedamp.spec.errors import InputError, StartError
from firedamp.spec.text import plain

# Typer's own tracebacks may show local variables, and keys are among them.
app = typer.Typer(
    cls=HelpGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100},
)


def _add(heading: str, *commands: Command) -> None:
    for command in commands:
        app.command(cls=HelpCommand, rich_help_panel=heading)(command)


_add("Get started", demo, init, schema, lab)
_add("Test a service", check, plan, run, hunt, capacity, watch, locust)
_add("Read results", report, compare, repro)
_add("Undo faults", heal, guardian)
app.add_typer(grafana, name="grafana", rich_help_panel="Read results")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(version("firedamp"))
        raise typer.Exit


@app.callback()
def firedamp(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Load-test an LLM inference service, and check that each answer is one that its caller was entitled to.

    Exit status: 0 pass, 1 fail, 2 bad usage or input, 3 inconclusive.
    """


def _exit(error: Exception, status: int) -> None:
    typer.echo(f"firedamp: {plain(str(error))}", err=True)
    sys.exit(status)


def main() -> None:
    """Runs the command line, and turns errors into messages and exit statuses."""
    try:
        app(prog_name="firedamp")
    except Unfinished as error:
        from firedamp.report.terminal.result import show

        if error.result:
            show(error.result, error.folder)
        _exit(error, error.exit_status)
    except InputError as error:
        _exit(error, 2)
    except StartError as error:
        _exit(error, 3)
    except Exception:
        # Python's own status for this is 1, which would read as a verdict on the target.
        sys.excepthook(*sys.exc_info())
        sys.exit(3)
