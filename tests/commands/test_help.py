"""Every command's `--help` is written for an operator, and the shared flags reach the API."""

import inspect
import re

import pytest
import typer
from typer.testing import CliRunner

from firedamp.api.keywords import read_options
from firedamp.cli import flags
from firedamp.cli.app import app


def walk(command, path=()):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from walk(inner, (*path, name))


COMMANDS = {" ".join(path): command for path, command in walk(typer.main.get_command(app))}
each_command = pytest.mark.parametrize("name", COMMANDS)


def help_of(name):
    shown = CliRunner().invoke(app, [*name.split(), "--help"], prog_name="firedamp", env={"COLUMNS": "200"})
    assert shown.exit_code == 0, shown.output
    return shown.output


@each_command
def test_help_shows_no_type_or_range_and_fits_100_columns(name):
    shown = help_of(name)
    assert re.findall(r"<[\w\[\]|]+>|<=|\d{10}|\[\[|\bNone\b", shown) == []
    assert [line for line in shown.splitlines() if len(line) > 100 and not line.startswith("  firedamp ")] == []


@each_command
def test_help_lists_every_flag_in_a_group_of_a_readable_size(name):
    groups = [re.findall(r"(?m)^  (--[\w-]+)", group) for group in help_of(name).split("\n\n")]
    options = [each for each in COMMANDS[name].params if each.param_type_name == "option" and not each.hidden]
    assert sorted(flag for group in groups for flag in group) == sorted(["--help", *(each.opts[0] for each in options)])
    assert max(map(len, groups)) <= 15
    assert [each.name for each in options if not (each.help and (each.is_flag or each.metavar))] == []


def test_help_gives_defaults_variables_and_an_example_on_one_line():
    assert "lab:DEFECT. Default: lab." in help_of("run")
    assert "Also read from $GRAFANA_URL. Required." in " ".join(help_of("grafana push").split())
    assert re.search(r"(?m)^  firedamp run soak .* --duration 10m$", help_of("run"))


def test_each_shared_flag_is_a_keyword_of_the_api():
    names = {each.name for group in flags.SHARED.values() for each in group}
    assert names <= set(inspect.signature(read_options).parameters)


def test_a_command_cannot_leave_out_a_flag_that_does_not_exist():
    with pytest.raises(ValueError, match="sede"):
        flags.takes(without="sede")
