"""Rewrites the manual's reference of keys, columns, flags and findings. Run `python -m support.reference` in tests/.

A table under `<!-- generated from NAME -->` gets its names, and its defaults or types, from the code. Its meanings, the
grouping of its rows, and the words for a default that the code leaves empty are written by hand in the page, and kept.

The text between `<!-- begin generated NAME -->` and `<!-- end generated -->` is written whole: the commands from their
help, and the findings from their checks. A finding's labelled lines are kept wherever its check gives no such line.
"""

import re
import sys
import textwrap
from pathlib import Path

import msgspec
import pyarrow as pa
import typer

from firedamp.cli.app import app
from firedamp.judge.check import RowCheck, in_order
from firedamp.record.rows import SCHEMA
from firedamp.spec.episode import Episode, Event, Request
from firedamp.spec.objectives import Drift, Objective
from firedamp.spec.plan import Fault, Plan
from firedamp.spec.scenario import Scenario
from firedamp.spec.target import Target
from firedamp.spec.workloads import Conversations, Sessions

PAGES = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
STRUCTS = {kind.__name__: kind for kind in (Target, Scenario, Conversations, Sessions, Objective, Drift, Plan, Fault)}
STRUCTS |= {kind.__name__: kind for kind in (Episode, Event, Request)}
TABLE = re.compile(r"(?m)^(<!-- generated from (\w+) -->\n\n.*\n.*\n)((?:\|.*\n)*)")
SECTION = re.compile(r"(?ms)^(<!-- begin generated (\w+) -->\n)(.*?)(?=^<!-- end generated -->)")
FINDING_LABELS = ("Meaning", "Effect", "Details", "Likely causes", "Next step")
UNDESCRIBED = "DESCRIBE THIS"
SHARES = {"share", "stream_share", "needle_share", "tools_share", "met_by", "latency", "idle_kv", "open_ended_share"}
SHARES |= {"interrupt_share"}


def _duration(seconds):
    if seconds and seconds % 60 == 0:
        return f"{seconds / 60:g}m"
    return f"{seconds * 1000:g}ms" if 0 < seconds < 1 else f"{seconds:g}s"


def _default(field):
    """The default as a file would spell it, or "" where the code's default is empty or is no plain value."""
    value = field.default
    if field.required:
        return "required"
    if isinstance(value, msgspec.Struct) and not isinstance(value, Request):  # which has a table of its own
        inner = {each.encode_name: _default(each).strip("`") for each in msgspec.structs.fields(value)}
        return ", ".join(f"`{name}: {text}`" for name, text in inner.items() if text)
    if not isinstance(value, str | int | float) or value == "":
        return ""
    if field.name == f"{field.encode_name}_s":
        return f"`{_duration(value)}`"
    if field.name in SHARES:
        return f"`{value:.0%}`"
    return f"`{value:g}`" if isinstance(value, float) else f"`{str(value).lower()}`"


def _type(kind):
    if pa.types.is_list(kind):
        return f"{_type(kind.value_type)}[]"
    return re.match("[a-z]+", str(kind))[0]


def from_code(source):
    """Each key's default, or each column's type."""
    if source == "columns":
        return {field.name: _type(field.type) for field in SCHEMA}
    fields = msgspec.structs.fields(STRUCTS[source])
    return {field.encode_name: _default(field) for field in fields if field.name != "format"}


def table(rows, facts):
    """Drops names that have gone, adds a row for each new one, and fills in the last cell."""
    left, lines = dict(facts), []
    for row in rows.splitlines():
        keys, meaning, by_hand = (cell.strip() for cell in row.strip("|").split("|"))
        if taken := {name: left.pop(name) for name in re.findall(r"`(\w+)`", keys) if name in left}:
            lines.append(_row(taken, meaning, by_hand))
    return "".join([*lines, *(_row({name: fact}, UNDESCRIBED, "") for name, fact in left.items())])


def _row(facts, meaning, by_hand):
    if len(set(facts.values())) == 1:
        last = next(iter(facts.values())) or by_hand
    elif all(facts.values()):
        last = ", ".join(facts.values())
    else:
        last = "; ".join(f"`{name}` is {fact}" for name, fact in facts.items() if fact)
    return f"| {', '.join(f'`{name}`' for name in facts)} | {meaning} | {last} |\n".replace("|  |", "| |")


def _leaf_commands(group, words="firedamp"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _leaf_commands(command, f"{words} {name}")
        elif not command.hidden:
            yield f"{words} {name}", command


def _is_argument(parameter):
    return parameter.param_type_name == "argument"


def _flag_name(parameter):
    return (parameter.metavar or parameter.name.upper()) if _is_argument(parameter) else parameter.opts[0]


def _flag_default(parameter):
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    if parameter.envvar:
        return f"`${parameter.envvar}`"
    return "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"


def _flag_row(parameter):
    if _is_argument(parameter):
        spellings = [_flag_name(parameter)]
    else:
        first, *others = *parameter.opts, *parameter.secondary_opts
        spellings = [f"{first} {parameter.metavar}" if parameter.metavar else first, *others]
    cells = ", ".join(f"`{each}`" for each in spellings), parameter.help or UNDESCRIBED, _flag_default(parameter)
    return ("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |").replace("|  |", "| |")


def _flag_rows(command):
    return {_flag_name(each): _flag_row(each) for each in command.params if not each.hidden}


def _shared_with_run(command, run_rows):
    """Says which rows of `run` hold for this command too, by naming them or the others, whichever are fewer."""
    rows = _flag_rows(command)
    accepted = {*rows, *(alias for each in command.params if not each.hidden for alias in each.opts)}
    shared = [f"`{name}`" for name, row in run_rows.items() if rows.get(name) == row]
    lacking = [f"`{name}`" for name in run_rows if name not in accepted]
    if len(shared) <= len(lacking):
        return f"It shares {', '.join(shared)} with `run`." if shared else ""
    return f"It takes the flags of `run`{', except ' if lacking else ''}{', '.join(lacking)}."


def commands(typer_app):
    """Lists the commands, then the flags of each. A flag that is the same as in `run` is described only there."""
    named = dict(_leaf_commands(typer.main.get_command(typer_app)))
    named = {"firedamp run": named["firedamp run"]} | named
    run_rows = _flag_rows(named["firedamp run"])
    overview, blocks = ["| Command | What it does |", "|---|---|"], []
    for words, command in named.items():
        summary = " ".join(command.help.partition("\n\n")[0].split())
        overview.append(f"| `{words}` | {summary} |")
        rows = _flag_rows(command)
        blocks.append(f"### `{words}`")
        if words != "firedamp run":
            blocks.append(textwrap.fill(_shared_with_run(command, run_rows), 120, break_on_hyphens=False))
            rows = {name: row for name, row in rows.items() if row != run_rows.get(name)}
        if rows:
            blocks.append("\n".join(["| Flag or argument | Meaning | Default |", "|---|---|---|", *rows.values()]))
    return "\n\n".join(filter(None, ["\n".join(overview), *blocks]))


def _finding_from_code(check, kind):
    """Gives a finding's lines by label. Its meaning is the paragraph of the module's docstring that it heads."""
    lines = {"Next step": check.kinds()[kind]}
    if found := re.search(rf"(?ms)^`{kind}`: (.*?)(?:\n\n|\Z)", sys.modules[check.__module__].__doc__ or ""):
        meaning = " ".join(found[1].split())
        lines["Meaning"] = meaning[0].upper() + meaning[1:]
    if issubclass(check, RowCheck):  # any other check chooses a severity only when it has seen the run
        effects = ["The answer is forbidden."] if check.forbids else []
        effects += ["Its warnings fail the run under `--strict`."] if check.fails_when_strict else []
        lines["Effect"] = " ".join(effects) or "It fails the run."
    return lines


def findings(checks, old_text):
    """Writes a section for each kind of finding, keeping the lines of the old text that the code doesn't give."""
    old, sections = dict(re.findall(r"(?ms)^### `(\w+)`\n(.*?)(?=^### |\Z)", old_text)), []
    for check in checks:
        for kind in check.kinds():
            by_hand = re.findall(r"(?m)^- \*\*(.*?)\.\*\* (.*(?:\n  .*)*)", old.get(kind, ""))
            lines = dict.fromkeys(FINDING_LABELS) | dict(by_hand) | _finding_from_code(check, kind)
            items = [f"- **{label}.** {text}" for label, text in lines.items() if text]
            sections.append("\n".join([f"### `{kind}`", "", *items]))
    return "\n\n".join(sections)


SECTIONS = {
    "commands": lambda old_text: commands(app),
    "findings": lambda old_text: findings([check for check in in_order() if check.is_built_in()], old_text),
}


def regenerated(text):
    text = TABLE.sub(lambda found: found[1] + table(found[3], from_code(found[2])), text)
    return SECTION.sub(lambda found: f"{found[1]}\n{SECTIONS[found[2]](found[3])}\n\n", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
