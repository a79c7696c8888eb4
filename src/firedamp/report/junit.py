"""`junit.xml`. It holds a failure or an error unless the verdict is a pass, since CI takes a skipped case for green."""

import xml.etree.ElementTree as ET
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from firedamp.record.summary import Summary
from firedamp.report import words
from firedamp.spec.text import plain

_MOST_REQUESTS = 20
_Mark = Literal["failure", "error", "skipped"] | None
_MARKS: dict[str, _Mark] = {"pass": None, "fail": "failure", "inconclusive": "error"}
_PART_MARKS: dict[str, _Mark] = {
    "crossed": "failure",
    "failed": "failure",
    "in doubt": "error",
    "not exercised": "skipped",
    "not run": "skipped",
}


class _Case(NamedTuple):
    group: str
    name: str
    mark: _Mark
    lines: list[str]  # the first is its message


def junit(result: words.Result, labels: Mapping[str, str]) -> str:
    cases = list(_cases(result))
    marks = [case.mark for case in cases]
    totals = {"tests": len(cases), "failures": marks.count("failure"), "errors": marks.count("error")}
    root = ET.Element("testsuites", {name: str(count) for name, count in totals.items()}, name="firedamp")
    suite = _child(root, "testsuite", name=f"firedamp {result.scenario}", skipped=marks.count("skipped"), **totals)
    if isinstance(result, Summary) and result.ended_at:
        suite.set("timestamp", f"{result.started_at:%Y-%m-%dT%H:%M:%S}")
        suite.set("time", f"{(result.ended_at - result.started_at).total_seconds():.3f}")
    properties = _child(suite, "properties")
    facts = {"verdict": result.verdict, "target": result.url, "model": result.model or "", "seed": result.seed}
    facts |= {"answers_verified": "false"} if result.load_only else {}
    for name, value in (facts | result.outcomes | {f"label.{name}": value for name, value in labels.items()}).items():
        _child(properties, "property", name=name, value=value)
    for case in cases:
        element = _child(suite, "testcase", classname=f"firedamp.{case.group}", name=case.name)
        body = _child(element, case.mark, message=case.lines[0]) if case.mark else _child(element, "system-out")
        body.text = "\n".join(map(plain, case.lines))
    ET.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ET.tostring(root, encoding="unicode")}\n'


def _child(parent: ET.Element, tag: str, **attributes: object) -> ET.Element:
    """Adds an element. XML has no way to write most control characters, not even escaped, so they are spelt out."""
    return ET.SubElement(parent, tag, {name: plain(str(value)) for name, value in attributes.items()})


def _cases(result: words.Result) -> Iterator[_Case]:
    verdict = [
        f"{result.verdict.upper()}. {words.meaning(result)}",
        words.subject(result),
        words.outcomes(result.outcomes),
    ]
    verdict += [f"Still down: {node}" for node in words.still_down(result)]
    yield _Case("run", "verdict", _MARKS[result.verdict], verdict)
    missing = result.missing_evidence
    yield _Case("run", "evidence", "error" if missing else None, missing or ["None that was asked for is missing."])
    for finding in result.findings:
        lines = [finding.message, f"Count: {finding.count:,}", f"Next: {finding.next_step}"]
        lines += [f"Requests: {' '.join(finding.requests[:_MOST_REQUESTS])}"] if finding.requests else []
        lines += [f"In the folder: {command}"] if (command := words.repro(result, finding)) else []
        fails = finding.severity == "fail"
        yield _Case("findings" if fails else "warnings", finding.kind, "failure" if fails else None, lines)
    for objective in result.objectives if isinstance(result, Summary) else ():
        mark: _Mark = "skipped" if objective.met is None else None if objective.met else "failure"
        got = "Too little evidence." if objective.met is None else f"Got {words.achieved(objective)}."
        yield _Case("objectives", f"{words.objective(objective)} ({objective.scope})", mark, [got])
    for part in result.parts if isinstance(result, Summary) else ():
        yield _Case("parts", part.name, _PART_MARKS.get(part.verdict), [f"{part.verdict}: {part.evidence}"])
    for fault in result.faults if isinstance(result, Summary) else ():
        yield _Case("faults", fault.fault, None if fault.took_effect else "skipped", [fault.detail])
    if result.not_covered:
        yield _Case("run", "not covered", "skipped", ["; ".join(result.not_covered)])
