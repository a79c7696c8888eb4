"""Lays out `--help` as plain text, with flags and commands under headings.

Typer's own layouts either show Python's types and ranges, or have no headings.
"""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup


class HelpCommand(TyperCommand):
    """A command whose help groups its flags."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        names = [_name(each) if each.required else f"[{_name(each)}]" for each in arguments]
        formatter.write_usage(ctx.command_path, " ".join(["[OPTIONS]", *names]))
        _write_body(self, ctx, formatter)


class HelpGroup(TyperGroup):
    """A group whose help groups its commands."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write_usage(ctx.command_path, "[OPTIONS] COMMAND ...")
        _write_body(self, ctx, formatter)


def _write_body(command: Any, context: Any, formatter: Any) -> None:
    for paragraph in command.help.split("\n\n"):
        formatter.write_paragraph()
        if paragraph.startswith("Example: "):  # on one line, to be copied
            formatter.write(f"Example:\n  {paragraph.removeprefix('Example: ').strip()}\n")
        else:
            formatter.write_text(paragraph)
    sections: dict[str, list[tuple[str, str]]] = defaultdict(list, Arguments=[])
    for name, inner in getattr(command, "commands", {}).items():
        sections[_heading(inner, "Commands")].append((name, inner.help.partition("\n")[0].partition(". ")[0]))
    for each in command.get_params(context):
        if not each.hidden:
            heading = "Arguments" if each.param_type_name == "argument" else _heading(each, "Options")
            sections[heading].append((_name(each), _description(each)))
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl([(name, words.removesuffix(".") + ".") for name, words in rows])


def _heading(item: Any, otherwise: str) -> str:
    heading = getattr(item, "rich_help_panel", None)
    return heading if isinstance(heading, str) else otherwise


def _name(parameter: Any) -> str:
    value: str = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value.strip("[]")
    return ", ".join(parameter.opts) + ("" if parameter.is_flag else f" {value}")


def _description(parameter: Any) -> str:
    notes = [parameter.help]
    if parameter.envvar:
        notes.append(f"Also read from ${parameter.envvar}.")
    if isinstance(parameter.show_default, str):
        notes.append(f"Default: {parameter.show_default}.")
    elif isinstance(parameter.default, str | int | float) and not isinstance(parameter.default, bool):
        notes.append(f"Default: {parameter.default}.")
    if parameter.required and parameter.param_type_name == "option":
        notes.append("Required.")
    return " ".join(notes)
