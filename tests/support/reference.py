"""Rewrites the manual's tables of keys and columns from the code. Run `python -m support.reference` in tests/.

A table under `<!-- generated from NAME -->` gets its names, and its defaults or types, from the code. Its meanings, the
grouping of its rows, and the words for a default that the code leaves empty are written by hand in the page, and kept.
"""

import re
from pathlib import Path

import msgspec
import pyarrow as pa

from firedamp.record.rows import SCHEMA
from firedamp.spec.objectives import Drift, Objective
from firedamp.spec.plan import Fault, Plan
from firedamp.spec.scenario import Scenario
from firedamp.spec.target import Target
from firedamp.spec.workloads import Conversations

PAGES = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
STRUCTS = {kind.__name__: kind for kind in (Target, Scenario, Conversations, Objective, Drift, Plan, Fault)}
TABLE = re.compile(r"(?m)^(<!-- generated from (\w+) -->\n\n.*\n.*\n)((?:\|.*\n)*)")
UNDESCRIBED = "DESCRIBE THIS"
SHARES = {"share", "stream_share", "needle_share", "tools_share", "met_by", "latency", "idle_kv"}


def _duration(seconds):
    if seconds and seconds % 60 == 0:
        return f"{seconds / 60:g}m"
    return f"{seconds * 1000:g}ms" if 0 < seconds < 1 else f"{seconds:g}s"


def _default(field):
    """The default as a file would spell it, or "" where the code's default is empty or is no plain value."""
    value = field.default
    if field.required:
        return "required"
    if isinstance(value, msgspec.Struct):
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


def regenerated(text):
    return TABLE.sub(lambda found: found[1] + table(found[3], from_code(found[2])), text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
