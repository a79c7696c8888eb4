"""Each kind of page, in a real Chromium."""

import pytest
from support import tiny
from support.browser import chromium, visit
from support.mock import Mock, refusal, says, workload
from support.reports import AWKWARD, SPELT, Page, junit, leaking, stored
from support.runs import cli

import firedamp
from firedamp.spec.target import Target

pytestmark = pytest.mark.real

HEADINGS = {
    "pass": "PASS",
    "fail": "FAIL",
    "inconclusive": "INCONCLUSIVE",
    "awkward": "FAIL",
    "search": "FAIL",
    "comparison": "Side by side",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    flags = {"ray": "off", "prompt_tokens": 400, "no_floor": True, "seed": 1}
    scripts = {
        "pass": lambda request: None,
        "fail": lambda request: says(mock.requests[0].code),
        "inconclusive": lambda request: refusal(503, "The queue is full"),
    }
    for name, script in scripts.items():
        with Mock(workload(script)) as mock:
            firedamp.run(target=mock.url, out=root / name, requests=12, **flags)
    with Mock(workload(scripts["fail"])) as mock:
        firedamp.capacity(target=mock.url, out=root / "search", rate=20, duration=1, first_token=5, yes=True, **flags)
    target = Target(url="http://127.0.0.1:1", model=AWKWARD)
    stored(root / "awkward", [leaking(AWKWARD, answer=AWKWARD)], target=target, scenario=tiny.scenario(name=AWKWARD))
    firedamp.rejudge(root / "awkward", with_answers=True)
    (root / "comparison").mkdir()
    assert cli("compare", root / "pass", root / "awkward", "--html", root / "comparison/report.html").status == 0
    return root


@pytest.fixture(scope="module")
def browser(folders):
    with chromium() as browser:
        yield browser


@pytest.mark.parametrize("name", HEADINGS)
def test_it_opens_offline_at_any_width_and_prints(browser, folders, name):
    url = (folders / name / "report.html").as_uri()
    with visit(browser, url) as (page, requests, errors):
        assert page.inner_text("h1") == HEADINGS[name]
        assert page.evaluate("getComputedStyle(document.querySelector('header')).borderTopStyle") == "solid"
        for width, shown, hidden in (1200, "wide", "narrow"), (400, "narrow", "wide"):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator(f".{shown} svg:visible").count() == page.locator("figure").count()
            assert page.locator(f".{hidden} svg:visible").count() == 0
        assert page.locator("figure").count() or name == "comparison"
        assert page.pdf().startswith(b"%PDF")
        assert (requests, errors) == ([url], [])


def test_an_answer_is_text_and_the_policy_would_stop_it_if_not(browser, folders):
    with visit(browser, (folders / "awkward/report.html").as_uri()) as (page, _, _):
        assert page.inner_text("blockquote") == SPELT
        assert page.locator("#planted, script").count() == 0
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = true'}))")
        assert page.evaluate("window.ran") is None


def test_a_searchs_finding_leads_to_its_step(browser, folders):
    folder = folders / "search"
    assert "firedamp repro step-01 r" in Page(folder).text("fail-foreign_canary")
    assert junit(folder).find(".//testcase[@name='verdict']/failure") is not None
    with visit(browser, (folder / "report.html").as_uri()) as (page, _, _):
        page.click("#fail-foreign_canary a")
        page.wait_for_url("**/step-01/report.html#fail-foreign_canary")
        assert "Marks that its prompt didn't hold" in page.inner_text("#fail-foreign_canary")
