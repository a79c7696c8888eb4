"""A finding as Markdown for an engine's tracker. It names no host or tenant, and holds only our own text."""

from collections.abc import Iterator

from firedamp.record.hunt import HuntFinding
from firedamp.record.manifest import Manifest
from firedamp.report import hunt_words
from firedamp.report.markdown import inert
from firedamp.spec.episode import ERROR, GARBLED_ANSWER, WRONG_ANSWER, Episode, Event, Request

_TITLES = {
    "foreign_canary": "A reply holds text from another request",
    "false_success": "A reply is cut short, and reported as complete",
    "hang": "A request never gets a reply",
    GARBLED_ANSWER: "A reply is garbled",
    WRONG_ANSWER: "A reply is wrong",
    ERROR: "A valid request fails",
}
_STAGES = {"sent": "is sent", "answering": "has its first token", "ended": "has ended"}


def race_report(found: HuntFinding, manifest: Manifest, stem: str, *, has_script: bool) -> str:
    features = hunt_words.listed(list(found.needs.values()))
    title = _TITLES.get(found.symptom, f"A request has the finding `{found.symptom}`")
    chaos = " --chaos PLAN" if found.episode.fault else ""
    how = (
        f"`python3 {stem}.py URL` needs only Python. It plays these events up to {found.episode.plays} times with "
        "fresh text, fills the caches and tries again, and exits 1 if the fault shows."
        if has_script
        else f"`firedamp run {stem}.yaml --target TARGET{chaos}` plays these events, and exits 1 if the fault shows."
    )
    parts = [
        f"# {title}{f', given {inert(features)}' if features else ''}",
        f"It showed in {hunt_words.rates(found.rates)}. {inert(hunt_words.needs(found))}",
        "## Versions and settings",
        "\n".join(f"- {name}: {inert(value)}" for name, value in _settings(manifest) if value),
        "## Steps",
        "\n".join(f"{at}. {inert(step)}" for at, step in enumerate(_steps(found.episode), 1)),
        how,
        "## Expected",
        "Each prompt is made of lines that no other has, and asks for some of them back. This answer was to begin:",
        f"```text\n{found.expected}\n```",
        "## Received",
        inert(found.received),
    ]
    return "\n\n".join(parts) + "\n"


def _settings(manifest: Manifest) -> Iterator[tuple[str, str | None]]:
    target, geometry = manifest.target, manifest.hunt and manifest.hunt.geometry
    yield "Engine", f"{manifest.engine or 'unknown'}, {manifest.engine_version or 'version not reported'}"
    for role, images in manifest.images.items():
        yield f"Image of {role}", ", ".join(image.rpartition("/")[2] for image in images)  # without its registry
    yield "Model", target.model
    sizes = {"Context": target.context_tokens, "KV pool": target.pool_tokens, "Page": geometry and geometry.page_tokens}
    yield from ((name, f"{tokens:,} tokens") for name, tokens in sizes.items() if tokens)
    roles = [node.role for node in target.nodes]
    yield "Nodes", ", ".join(f"{roles.count(role)} {role}" for role in dict.fromkeys(roles))
    if geometry:
        speeds = 1 / geometry.prefill_token_s, 1 / geometry.output_token_s
        yield "Speed when idle", "{:,.0f} prompt tokens and {:,.0f} output tokens a second".format(*speeds)
    yield "Found", f"{manifest.started_at:%Y-%m-%d}, by Firedamp {manifest.firedamp}, seed {manifest.seed}"


def _steps(episode: Episode) -> Iterator[str]:
    senders = list(dict.fromkeys(request.tenant for request in episode.requests.values()))
    for event in episode.events:
        if event.cancel:
            yield f"{_when(event)}, close the connection of {event.cancel}{', half uploaded' * event.in_upload}."
        elif event.retry_of:
            yield f"{_when(event)}, send {event.send} with the same bytes as {event.retry_of}."
        else:
            sender = f" as client {senders.index(event.request.tenant) + 1}" if len(senders) > 1 else ""
            yield f"{_when(event)}, send {event.send}{sender}: {', '.join(_shape(event.request, episode))}."
    if fault := episode.fault:
        yield f"{fault.at_s * 1000:.0f} ms after the start, inject the fault {fault}."


def _when(event: Event) -> str:
    moment = f"{event.anchor} {_STAGES[event.stage]}" if event.anchor else "the start"
    if event.wait_s:
        return f"{event.wait_s * 1000:.0f} ms after {moment}"
    return f"As soon as {moment}" if event.anchor else "At the start"


def _shape(request: Request, episode: Episode) -> Iterator[str]:
    yield f"{request.prompt_tokens:,} prompt tokens"
    if request.prefix:
        yield f"of which the first {episode.prefixes[request.prefix]:,} are the prefix {request.prefix}"
    yield f"up to {request.output_tokens} output tokens"
    yield "streamed" if request.stream else "not streamed"
    options = {
        f"on the {request.api} API": request.api,
        f"to {request.model or request.adapter}": request.model or request.adapter,
        "with tools": request.tools,
        f"with {request.choices} choices": request.choices > 1,
        f"with {request.logprobs} log-probabilities": request.logprobs,
        "with stop strings": request.stop,
        "read slowly": request.slow_reader,
    }
    yield from (words for words, is_on in options.items() if is_on)
