"""`summary.md`: a few lines for a CI job's summary or a pull request."""

import itertools
import re
from collections.abc import Iterator, Mapping

from firedamp.record.summary import Summary
from firedamp.report import latency_words, words
from firedamp.spec.text import plain

# Backslashes don't stop a forge from making links, mentions and emoji, so any other word goes in a code span.
_HARMLESS = re.compile(r"""(?!.*www\.)[("']?[^\W_]+(?:[-_.,/'][^\W_]+)*%?[)"']?[.,;:]?""", re.IGNORECASE)


def inert(text: str) -> str:
    """The text as Markdown that shows it and does nothing, anywhere but at the start of a line or in a table."""
    words_and_quotes = re.findall(r"(?:`[^`]*`|[^ ])+", " ".join(plain(text).split()))
    runs = itertools.groupby(words_and_quotes, key=lambda word: bool(_HARMLESS.fullmatch(word)))
    return " ".join(" ".join(run) if harmless else _code(" ".join(run)) for harmless, run in runs)


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def markdown(result: words.Result, labels: Mapping[str, str]) -> str:
    facts = "\n".join(f"- **{name}:** {inert(value)}" for name, value in _facts(result, labels) if value)
    parts = [f"## Firedamp: {result.verdict.upper()}", words.meaning(result), facts]
    for finding in result.findings:
        parts.append(f"### `{finding.kind}`: {finding.severity}, {finding.count:,}")
        lines = [f"- **Evidence:** {inert(finding.message)}", f"- **Next:** {finding.next_step}"]
        lines += [f"- **In the folder:** {_code(plain(command))}"] if (command := words.repro(result, finding)) else []
        parts.append("\n".join(lines))
    return "\n\n".join(parts) + "\n"


def _facts(result: words.Result, labels: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    yield from (("Still down", node) for node in words.still_down(result))
    yield from (("Missing", reason) for reason in result.missing_evidence)
    yield "Tested", f"{words.subject(result)}, seed {result.seed}"
    yield "Labels", "; ".join(f"{name}: {value}" for name, value in labels.items())
    yield "All requests", words.outcomes(result.outcomes)
    if isinstance(result, Summary):
        if not result.is_check:
            yield "Useful throughput", words.throughput(result, result.useful_throughput)
        for measure, cells in latency_words.rows(result.latency.overall) if result.latency else ():
            yield measure.capitalize(), ", ".join(map(" ".join, zip(latency_words.STATISTICS, cells, strict=True)))
        bounds = (f"{words.bound(b.leak_rate_under)} ({b.name} tokens)" for b in result.bands if b.leak_rate_under)
        yield "Rate of visible leaks, at 95%", "; ".join(bounds)
        yield from words.workload_lines(result)
        yield from ((part.name, f"{part.verdict}: {part.evidence}") for part in result.parts)
    else:
        yield "Capacity", words.capacity(result)
        yield "At the highest load met", words.held_point(result)
        if result.held and result.verdict != "fail":
            yield "Useful throughput", words.throughput(result, result.held.useful_throughput)
    yield "Known answers", words.known_answers(result)
    yield "Boundary", words.boundary(result.boundary)
    yield "Not covered", "; ".join(result.not_covered)
