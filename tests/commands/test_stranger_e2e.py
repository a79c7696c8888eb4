"""What a new user meets first: help, an editor's schemas, a plan, and files far beyond the limits."""

import csv
import json
import re
import resource
from datetime import datetime
from pathlib import Path

import jsonschema
import pytest
import typer
from ruamel.yaml import YAML
from support.components import shared_data
from support.mock import Mock
from support.runs import cli
from typer.testing import CliRunner

import firedamp
from firedamp.cli.app import app

ROOT = Path(__file__).parents[2]


def commands(group=None, path=()):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        yield from commands(command, (*path, name)) if hasattr(command, "commands") else [((*path, name), command)]


def test_each_commands_help_has_an_example_of_its_own_flags():
    for path, command in commands():
        example = re.search(r"Example:\s+firedamp (.*)", " ".join(command.help.split()))
        assert example and example[1].startswith(" ".join(path)), path
        flags = {name for parameter in command.params for name in parameter.opts}
        assert set(re.findall(r"(?<= )--[a-z-]+", example[1])) <= flags, path


def test_the_shell_completes_commands_and_flags():
    def offered(line):
        words = {"_FIREDAMP_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        return CliRunner().invoke(app, env=words, prog_name="firedamp").output.split()

    assert offered("firedamp ca") == ["capacity"]
    assert offered("firedamp run --cha") == ["--chaos"]


@pytest.mark.parametrize(
    ("kind", "folder", "wrong"),
    [
        ("scenario", "scenarios", {"phases": [{"name": "a", "arrivals": "often"}]}),
        ("plan", "chaos", {"faults": [{"kind": "kill", "lasts": "1s"}]}),
        ("target", "cluster/targets", {"model": "has no url"}),
    ],
)
def test_the_schemas_take_every_shipped_file_and_refuse_a_wrong_one(kind, folder, wrong):
    schema = json.loads(CliRunner().invoke(app, ["schema", kind]).output)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator, files = jsonschema.Draft202012Validator(schema), sorted((ROOT / folder).glob("*.yaml"))
    assert files
    for path in files:
        validator.validate(YAML(typ="safe").load(path))
    assert not validator.is_valid(wrong)


def test_a_plan_is_the_same_for_the_same_input_and_seed():
    with Mock() as mock:
        one, again, other = (
            firedamp.plan("soak", target=mock.url, chaos="saturate-kv", duration="1m", seed=seed) for seed in (1, 1, 2)
        )
    assert one == again
    assert one[1:] != other[1:]


def test_the_azure_trace_gives_one_plan_as_published_and_as_a_spreadsheet_saves_it(tmp_path):
    published = shared_data("traces/azure_llm_2023_conv.csv")
    header, *rows = csv.reader(published.read_text().splitlines())
    forms = {
        "german": ("cp1252", ";", lambda at: f"{at:%d.%m.%Y %H:%M:%S},{at.microsecond // 1000:03}"),
        "unicode": ("utf-16", "\t", lambda at: f"{at:%m/%d/%Y %I:%M:%S.%f %p}"),
        "excel": ("utf-8-sig", ",", lambda at: f"{at:%M:%S}.{at.microsecond // 100_000}"),
    }
    with Mock() as mock:
        expected = firedamp.plan(target=mock.url, trace=published, seed=1)
        for name, (encoding, delimiter, spelt) in forms.items():
            with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
                saved = [[prompt, spelt(datetime.fromisoformat(at)), output] for at, prompt, output in rows]
                title = [["Trace für den Start", "", ""], ["", "", ""]]
                csv.writer(file, delimiter=delimiter).writerows([*title, [header[1], header[0], header[2]], *saved])
            assert firedamp.plan(target=mock.url, trace=tmp_path / name, seed=1) == expected


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{at}: &a{at} [*a{at - 1}, *a{at - 1}]\n" for at in range(1, 40))
TOO_MUCH = {
    "aliases": ("--target", "url: http://127.0.0.1:1\nbody:\n" + re.sub("(?m)^a", "  a", BOMB), "aliases expand past"),
    "brackets": ("--chaos", "faults: " + "[" * 100_000, "deeper than the limit of 50 levels"),
    "digits": ("--chaos", "faults: [{kind: kill, at: " + "1" * 900_000 + "x}]", "is not a duration"),
    "size": ("--chaos", "# " + "x" * (1 << 20), "larger than the limit"),
    "trace brackets": ("--trace", '{"note": ' + "[" * 100_000, "nest too deeply"),
    "trace line": ("--trace", "," * 4 + "x" * (5 << 20), "longer than the limit"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_file_beyond_the_limits_is_refused_under_a_cap_on_memory(tmp_path, name):
    flag, text, words = TOO_MUCH[name]
    (tmp_path / "file").write_text(text)

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    target = [] if flag == "--target" else ["--target", "http://127.0.0.1:1"]
    done = cli("plan", *target, flag, tmp_path / "file", preexec_fn=cap)
    assert (done.status, words in done.text, len(done.text) < 1000) == (2, True, True), done.text[:1000]
