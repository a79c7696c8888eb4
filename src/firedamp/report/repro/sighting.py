"""Says what one request should have had and what it got. It quotes only our own text, and never an answer."""

from collections.abc import Mapping

from firedamp.drive.bodies import Bodies
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record
from firedamp.spec.episode import ERROR, GARBLED_ANSWER, WRONG_ANSWER
from firedamp.traffic.lines import line_of
from firedamp.traffic.tasks import asked_lines

_SHOWN = 3


def expected_and_received(
    manifest: Manifest, victim: Record, played: Mapping[str, Record], symptom: str
) -> tuple[str, str]:
    bodies = Bodies(manifest)
    planted = bodies.canaries.planted(victim)
    documents = bodies.prompts.documents(victim, planted["code"])
    lines = [str(line_of(documents, at)) for at in asked_lines(victim)[:_SHOWN]] if victim.lines else []
    ticket = [] if victim.ask == "repeat" else [f"Ticket {planted['ticket']}"]
    return "\n".join([*ticket, *lines]), f"The request {victim.event} {_received(victim, played, symptom)}."


def _received(victim: Record, played: Mapping[str, Record], symptom: str) -> str:
    names = {record.request_id: f"the request {name}" for name, record in played.items()}
    foreign = sorted((mark for mark in victim.marks if not mark.in_prompt), key=lambda mark: not mark.source_request)
    ending = f"finish reason {victim.finish_reason}" if victim.finish_reason in ("stop", "length") else "no usual end"
    written = f"after {victim.server_output_tokens or 'some'} of its {victim.output_tokens} tokens"
    if foreign:
        mark = foreign[0]
        source = names.get(mark.source_request or "", "an earlier request" if mark.source_request else "a request")
        return f"got {mark.text}, which only the prompt of {source} held"
    if symptom in (GARBLED_ANSWER, WRONG_ANSWER):
        wrong = f"the damage {victim.damage.replace('_', ' ')}" if victim.damage else "neither its ticket nor its lines"
        return f"got an answer with {wrong}, with {ending} {written}"
    if symptom == ERROR or victim.refusal:
        return f"got HTTP {victim.status or '-'} and an error of the kind {victim.refusal or 'cut short'}"
    if victim.ending == "deadline":
        return f"had no outcome in {victim.deadline_s:.0f} s"
    forced = f", though it set {victim.padding[0]}" if victim.padding and victim.finish_reason == "stop" else ""
    return f"got HTTP {victim.status}, with {ending} {written}{forced}"
