"""The reports that real commands leave, and the example that gates a deployment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.mock import refusal, says, workload
from support.reports import AWKWARD, SPELT, Page, junit, rendered, text
from support.runs import cli

import firedamp

REPORTS = ("report.html", "junit.xml", "summary.md")
GATE = Path(__file__).parents[2] / "docs/examples/test_launch_gate.py"


def test_answers_are_shown_only_when_asked_for(serve, run):
    def script(request):
        said = f"private words {mock.requests[0].code}"
        return says(said) if request.id == "r0" else refusal(500, said)

    mock = serve(workload(script))
    folder = run(mock).folder
    written = {name: (folder / name).read_text() for name in REPORTS}
    assert all((folder / name).stat().st_mode & 0o777 == 0o600 for name in REPORTS)
    assert not any("private words" in report for report in written.values())
    assert mock.requests[0].code in written["report.html"]

    assert cli("report", folder, "--with-answers").status == 1
    assert Page(folder).text("findings").count("private words") == 3
    assert "This copy shows answers" in Page(folder).text()
    assert all((folder / name).read_text() == written[name] for name in REPORTS[1:])

    firedamp.rejudge(folder)
    assert {name: (folder / name).read_text() for name in REPORTS} == written


def test_text_from_servers_and_files_stays_text(serve, run, scenario):
    mock = serve(workload(lambda request: says(f"{AWKWARD} {mock.requests[0].code}")), models=(AWKWARD,))
    tenant = "<b>[/x]\x1b[2J*a*"
    given = scenario(name=AWKWARD, description=AWKWARD, tenants=[{"name": tenant}])
    folder = run(mock, given, label={"note": AWKWARD}).folder
    shown = cli("report", folder, "--with-answers")

    page, markdown = Page(folder), rendered((folder / "summary.md").read_text())
    assert SPELT in text(page.part("findings").find(".//blockquote"))
    assert page.text("evidence-of").count(SPELT) == 4
    assert page.rows("leaks")[1][0] == r"<b>[/x]\x1b[2J*a*"
    assert not {"script", "img"} & {element.tag for element in page.root.iter()}
    assert junit(folder).find(".//property[@name='model']").get("value") == SPELT
    assert text(markdown).count(SPELT) == 3
    assert {element.tag for element in markdown.iter()} == {"root", "h2", "h3", "p", "ul", "li", "strong", "code"}
    assert SPELT in shown.stdout
    for output in shown.text, *((folder / name).read_bytes().decode() for name in REPORTS):
        assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("leaks", [False, True])
def test_the_example_gates_a_deployment(serve, leaks):
    mock = serve(workload(lambda request: says(mock.requests[0].code)) if leaks else None, context_tokens=4096)
    env = os.environ | {"LAUNCH_TARGET": mock.url, "LAUNCH_SCENARIO": "smoke"}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-q", GATE]
    ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200, check=False)
    assert ran.returncode == leaks, ran.stdout
    assert ("2 failed" if leaks else "2 passed") in ran.stdout
    assert ("foreign_canary: The answer to" in ran.stdout) == leaks
    assert len(list(Path("runs").glob("*/report.html"))) == 2


@pytest.mark.parametrize("name", REPORTS)
def test_a_run_never_replaces_a_file_of_the_same_name(tmp_path, name):
    (tmp_path / name).write_text("the operator's own")
    with pytest.raises(firedamp.InputError, match=f"already holds {name}"):
        firedamp.run(target="http://127.0.0.1:1", ray="off", out=tmp_path)
