"""The manual's commands, links and lists agree with the product."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from support import reference

from firedamp.cli.app import app
from firedamp.judge.check import next_steps
from firedamp.record.rows import SCHEMA

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("*/README.md")),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def parse(words):
    command, context = typer.main.get_command(app), None
    while hasattr(command, "commands") and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("firedamp", words, context)


@each_page
def test_its_commands_are_accepted(page):
    blocks = re.findall(r"(?ms)^```(?:sh|console)\n(.*?)^```|^(    firedamp .*?)$", page.read_text())
    for line in "\n".join(map("".join, blocks)).replace("\\\n", " ").splitlines():
        if found := re.match(r"\s*(?:\$ )?firedamp ([^|>&]*)", line):
            parse(shlex.split(found[1], comments=True))


def test_a_wrong_command_is_not():
    with pytest.raises(Exception, match="--no-such-flag"):
        parse(["run", "--no-such-flag"])


@each_page
def test_its_links_and_paths_lead_somewhere(page):
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", text):
        assert any((base / path).exists() for base in (ROOT, ROOT / "src/firedamp", page.parent)), path


def test_the_reference_has_every_command_finding_and_column():
    commands, findings, folder = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("commands", "findings", "run-folder")
    )
    assert [name for name in typer.main.get_command(app).commands if f"| `firedamp {name}" not in commands] == []
    assert [kind for kind, step in next_steps().items() if f"## `{kind}`" not in findings or step not in findings] == []
    assert [name for name in SCHEMA.names if f"`{name}`" not in folder] == []


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_its_tables_of_keys_and_columns_are_current(page):
    text = page.read_text()
    assert text == reference.regenerated(text), "run `python -m support.reference` in tests/"
    assert reference.UNDESCRIBED not in text


def test_each_generated_table_is_in_the_manual_once():
    sources = [found[2] for page in reference.PAGES for found in reference.TABLE.finditer(page.read_text())]
    assert sorted(sources) == sorted([*reference.STRUCTS, "columns"])


def test_a_table_follows_the_code_and_keeps_what_was_written_by_hand():
    rows = "| `a`, `gone` | First. | `1` |\n| `b` | Second. | discovered |\n| `old` | Third. | |\n"
    assert reference.table(rows, {"a": "`2`", "b": "", "new": "`3`"}).splitlines() == [
        "| `a` | First. | `2` |",
        "| `b` | Second. | discovered |",
        f"| `new` | {reference.UNDESCRIBED} | `3` |",
    ]
