"""The manual's commands, links and lists agree with the product."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import pytest
import typer
from support import reference

from firedamp.cli.app import app
from firedamp.judge.check import RowCheck, next_steps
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
def test_its_generated_parts_are_current(page):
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


def test_each_generated_section_is_in_the_manual_once():
    sources = [found[2] for page in reference.PAGES for found in reference.SECTION.finditer(page.read_text())]
    assert sorted(sources) == sorted(reference.SECTIONS)


def test_flags_come_from_the_help_and_shared_ones_are_described_once():
    small = typer.Typer()
    seed_option = typer.Option(metavar="N", help="Repeats a run.")

    @small.command()
    def probe(
        seed: Annotated[int, seed_option] = 7,
        mode: Annotated[str, typer.Option(metavar="a|b", help="Which way.", show_default="either")] = "",
        old: Annotated[bool, typer.Option(hidden=True)] = False,
    ):
        """Probe it.

        Example: probe
        """

    @small.command()
    def run(seed: Annotated[int, seed_option] = 7):
        """Run it."""

    text = reference.commands(small)
    assert "| `firedamp run` | Run it. |\n| `firedamp probe` | Probe it. |" in text
    assert text.count("| `--seed N` | Repeats a run. | `7` |") == 1
    assert "It takes the flags of `run`." in text
    assert r"| `--mode a\|b` | Which way. | either |" in text
    assert "--old" not in text


def test_a_new_finding_needs_no_hand_edit_and_notes_on_an_old_one_are_kept():
    class New(RowCheck):
        name, next_step, forbids = "new", "Mend it.", True

    fresh = "### `new`\n\n- **Effect.** The answer is forbidden.\n- **Next step.** Mend it."
    assert reference.findings([New], "### `gone`\n\n- **Details.** Old.\n") == fresh
    noted = fresh.replace("- **Next", "- **Details.** Two\n  lines.\n- **Next")
    assert reference.findings([New], noted.replace("Mend it.", "Stale.")) == noted
