"""Tells what happened in one of the demo's runs. Every figure comes from its stored rows."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from rich.text import Text

from firedamp.record.folder import RunFolder
from firedamp.record.summary import Summary
from firedamp.report.terminal.result import outcomes_line, verdict_word
from firedamp.spec.text import plain, seconds

Row = dict[str, Any]


def story(engine: str, summary: Summary, folder: RunFolder) -> Iterator[Text]:
    target = folder.read_manifest().target
    context, pool = target.context_tokens or 0, target.pool_tokens or 0
    rows = [row for part in folder.rows() for row in part.to_pylist() if row["role"] == "workload"]
    beyond = [row for row in rows if row["prompt_tokens"] > pool]
    yield Text(f"The {engine} engine: context {context:,} tokens, prefill pool {pool:,}", "bold underline")
    if answered := [row["first_token_s"] for row in beyond if row["first_token_s"] is not None]:
        ok = sum(row["status"] == 200 for row in rows)
        yield Text.assemble(
            "A status-and-speed test would say ",
            ("PASS", "green") if ok == len(rows) else ("FAIL", "red"),
            f": {ok} of {len(rows)} requests got HTTP 200,\n",
            f"  and the {len(answered)} longest began to answer in a median of {seconds(median(answered))}.",
        )
    if refused := [row for row in beyond if row["outcome"] == "refused"]:
        statuses = ", ".join(sorted({str(row["status"]) for row in refused}))
        yield Text(f"It refused {len(refused)} of the {len(beyond)} prompts beyond its pool, with HTTP {statuses}.")
    yield Text.assemble("Firedamp says ", verdict_word(summary.verdict), ": ", outcomes_line(summary), ".")
    yield from _leak(summary, {row["request_id"]: row for row in rows}, pool)
    yield from (Text(f"  {plain(reason)}") for reason in summary.missing_evidence)
    yield Text(f"Data: {folder.path}\n", "dim")


def _leak(summary: Summary, rows: dict[str, Row], pool: int) -> Iterator[Text]:
    leak = next((leak for finding in summary.findings for leak in finding.leaks if leak.request in rows), None)
    if leak is None:
        return
    row = rows[leak.request]
    source = f"{leak.source_request or 'a request'} ({leak.source_tenant})"
    yield _finding("foreign_canary", f"{leak.request} ({leak.tenant}) was answered with text from {source}:")
    quote = Text(f'   "{plain(" ".join(row["answer"].split()))[:88]}..."')
    quote.highlight_words([mark["text"] for mark in row["marks"] if not mark["in_prompt"]], "reverse")
    yield quote
    if "too_fast" in row["findings"]:
        yield _finding(
            "too_fast",
            f"its first token came in {seconds(row['first_token_s'])}, against a floor of {seconds(row['floor_s'])}",
        )
    if "over_limit_answered" in row["findings"]:
        yield _finding("over_limit_answered", f"its {row['prompt_tokens']:,} tokens don't fit a pool of {pool:,}")


def _finding(kind: str, words: str) -> Text:
    return Text.assemble("  ", (kind, "bold red"), ": ", words)
