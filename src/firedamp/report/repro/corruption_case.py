"""The data that the script for `corrupt_output` holds: each arm's bodies, with blanks for their lines and codes."""

import json
import re
from typing import Any

from firedamp.drive.bodies import Bodies
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record
from firedamp.report.repro.case import body_of, target_of, with_stand_in_salts
from firedamp.report.repro.corruption_arms import Arm, Arms
from firedamp.report.repro.evidence import Evidence
from firedamp.traffic.lines import ADDRESS, BLOCK_LINES, Document, line_of, source_of

LINES = re.compile(rf"(?:({ADDRESS.pattern}): [^\\]*\\n)+")  # in JSON text


def corruption_case(evidence: Evidence, manifest: Manifest, arms: Arms) -> dict[str, Any]:
    manifest = with_stand_in_salts(manifest)
    bodies = Bodies(manifest)
    blocks: list[dict[str, Any]] = []

    def of_arm(arm: Arm) -> dict[str, Any]:
        requests = [
            {
                "like": record.request_id,
                "tenant": record.tenant,
                "tokens": record.prompt_tokens,
                "cached": cached,
                "lines": record.lines,
                **({"judged_lines": arm.judged_lines(record, manifest)} if arm.judged_tokens else {}),
                "path": bodies.dialect(record).path,
                "deadline_s": round(record.deadline_s, 3),
                "body": _with_blanks(bodies, record, blocks),
            }
            for record, cached in zip(arm.requests, arm.cached, strict=True)
        ]
        return {"name": arm.name, "at_once": arm.at_once, "requests": requests}

    tenants = {record.tenant for record in (*arms.suspect.requests, *arms.control.requests)}
    return target_of(manifest, tenants, evidence.probe, ", ".join(evidence.findings)) | {
        "answers": arms.answers,
        "margin": arms.margin,
        "needs_hits": arms.needs_hits,
        "suspect": of_arm(arms.suspect),
        "control": of_arm(arms.control),
        "blocks": blocks,
    }


def _with_blanks(bodies: Bodies, record: Record, blocks: list[dict[str, Any]]) -> Any:
    """Returns a request's body with blanks, and adds to `blocks` any new kind that they name."""
    planted = bodies.canaries.planted(record)
    documents = bodies.prompts.documents(record, planted["code"])
    owners = [*(part.owner for part in record.parts), record.author or record.tenant]

    def blank(lines: re.Match[str]) -> str:
        source = source_of(lines[1], documents)
        assert source
        owner = owners[documents.index(source[0])]
        if (block := block_of(bodies.canaries.dye[owner] if owner else [])) not in blocks:
            blocks.append(block)
        count = lines[0].count("\\n") // BLOCK_LINES
        return f"<{count} blocks of kind {blocks.index(block)}>"

    text = LINES.sub(blank, json.dumps(body_of(bodies, record)))
    for index in record.lines:
        text = text.replace(line_of(documents, index).address, f"<address {index}>")
    for kind, code in [*planted.items(), *(("code", document.name) for document in documents)]:
        text = text.replace(code, f"<{kind}>")
    return json.loads(text)


def block_of(dye: list[str]) -> dict[str, Any]:
    """Returns the sentences of a block as a format string, with the words that go into it in any order."""
    document = Document("{code}", ["{}"] * len(dye), 1)
    return {"text": "\n".join(document.line(at).text for at in range(BLOCK_LINES)), "words": dye}
