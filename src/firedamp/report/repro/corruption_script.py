#!/usr/bin/env python3
"""Reproduces wrong answers that Firedamp, a tester for LLM inference services, found. It needs Python 3.8 or later.

    python3 THIS_FILE [URL]

Each prompt is made of fresh lines with random addresses, and asks for some of them back, so its answer is known. The
"suspect" arm has the shapes of requests that went wrong. The "control" arm is the same, without the condition that
they shared. Models slip, so the fault shows only if the suspect arm goes wrong far more often than the control, or if
answers turn to token salad. Only counts and the prompts' own lines are printed, never a reply's text.

This file holds no value that may be a secret. It reads keys, and the header and body values listed under "hidden",
from environment variables. A body value is JSON, or else text.
It honours HTTP_PROXY, HTTPS_PROXY and NO_PROXY.

Exit status: 1 the fault showed, 0 it didn't, 2 it could not be tested.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import math
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from firedamp.report.repro.script_connection import Untested, connect
from firedamp.report.repro.script_grading import grade
from firedamp.report.repro.script_parts import body_of, fresh_code, fresh_lines, headers_of, main
from firedamp.report.repro.script_transcript import Transcript

CASE: dict[str, Any] = {}

FALSE_ALARMS = 1e-3
LEAST_SALADS = 3
LEAST_HIT_TOKENS = 64  # any fewer are only the chat template
WARMING_SENDS = 4  # with several replicas, a prompt may have to be sent a few times before it hits
MAX_REPLY_BYTES = 32 << 20


class Reply(NamedTuple):
    text: str
    finish_reason: str | None
    cached_tokens: int | None


def fill_in(request: dict[str, Any]) -> tuple[str, list[str]]:
    """Returns a body with fresh text, which lacks only its ticket, and the lines that it asks for."""
    lines: list[str] = []

    def blocks(blank: re.Match[str]) -> str:
        first, block = len(lines), CASE["blocks"][int(blank[2])]
        lines.extend(fresh_lines(block, code, int(blank[1]) * len(block["text"].splitlines())))
        return "".join(line + "\\n" for line in lines[first:])

    code = fresh_code(8)
    body = re.sub(
        r"<(\d+) blocks of kind (\d+)>", blocks, json.dumps(body_of(request, CASE["tenants"][request["tenant"]]))
    )
    body = re.sub(r"<address (\d+)>", lambda blank: lines[int(blank[1])][:8], body)
    body = body.replace("<code>", code).replace("<needle>", fresh_code(8))
    *singles, first, last = request["lines"]
    return body, [lines[at] for at in singles] + lines[first : last + 1]


def post(url: str, request: dict[str, Any], body: str) -> Reply:
    """http.client follows no redirect, so a key goes only to this URL, through any proxy that the environment names."""
    tenant, timeout_s = CASE["tenants"][request["tenant"]], request["deadline_s"]
    headers = headers_of(tenant)
    connection, asked = connect(url, request["path"], headers, CASE["ca_pem"])
    connection.sock.settimeout(timeout_s)
    whole, until = bytearray(), time.monotonic() + timeout_s
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("POST", asked, body.encode(), headers)
        response = connection.getresponse()
        if response.status == 407:
            raise Untested("the proxy wants a user name and password, or rejected them")
        if response.status in (401, 403):
            raise Untested(f"the key of {request['tenant']} is missing or was rejected; put it in ${tenant['key_env']}")
        while response.status == 200 and time.monotonic() < until and (data := response.read1(1 << 16)):
            whole += data
            if len(whole) > MAX_REPLY_BYTES or re.search(rb"\ndata: ?\[DONE\]", whole[-32:]):
                break
    heard = Transcript()
    for data in re.findall(rb"(?m)^data:(.*)", whole) or [bytes(whole)]:
        heard.take(data, 0)
    _, cached_tokens, written = heard.counts()
    is_spent = heard.finish_reason and written >= request["body"].get("max_output_tokens", math.inf)
    text = re.sub(r"(?s)^.*</think>|<think>.*", "", heard.content)
    return Reply(text, "length" if is_spent else heard.finish_reason, cached_tokens)


def attempt(url: str, arm: str, request: dict[str, Any]) -> tuple[str, str]:
    """Sends one fresh prompt. Returns the outcome, and the line at which the answer ended or went wrong."""
    body, lines = fill_in(request)
    for sent in range(WARMING_SENDS if request["cached"] else 1):
        reply = post(url, request, body.replace("<ticket>", fresh_code(8)))
        is_cold = reply.cached_tokens is not None and reply.cached_tokens < LEAST_HIT_TOKENS
        if sent and not is_cold:
            break
    if reply.finish_reason not in ("stop", "length") or not reply.text.strip():
        return "unanswered", ""
    right_lines, outcome = grade(reply.text, lines, reply.finish_reason == "length")
    first, end = request.get("judged_lines", (0, math.inf))  # for a fault late in the output
    if outcome == "right" and not right_lines:
        return "ended early", ""
    if right_lines >= end and (outcome == "wrong" or arm == "control"):
        return "right", ""
    if outcome != "salad" and is_cold and request["cached"] and CASE["needs_hits"]:
        return "not cached", ""
    if outcome != "salad" and right_lines < first:
        return "ended early", ""
    return outcome, lines[min(int(right_lines), len(lines) - 1)]


def right_and_wrong(arm: Counter[str]) -> tuple[int, int]:
    return arm["right"], arm["wrong"] + arm["salad"]


def evidence(suspect: Counter[str], control: Counter[str]) -> float:
    """Returns a likelihood ratio for the suspect arm's share of wrong answers being higher by more than the margin.

    Where it is not, the ratio ever reaches 1/a with a probability of at most a, however often it is looked at.
    """
    arms, margin = [right_and_wrong(suspect), right_and_wrong(control)], CASE["margin"]
    shares = [wrong / max(1, right + wrong) for right, wrong in arms]
    if shares[0] - shares[1] <= margin:
        return 0.0
    averaged = sum(math.lgamma(k + 0.5) + math.lgamma(m + 0.5) - math.lgamma(k + m + 1) for k, m in arms)

    def fit(share: float) -> float:
        sides = (arms[0], share + margin), (arms[1], share)
        return sum(right * math.log(1 - p) + wrong * math.log(p) for (right, wrong), p in sides)

    best = max(fit((1 - margin) * (step + 0.5) / 2000) for step in range(2000))
    return math.exp(min(averaged - 2 * math.log(math.pi) - best, 100))


def reproduce(url: str) -> str | None:
    """Sends the arms by turns. Returns the evidence of the fault as soon as there is enough."""
    print(f"Suspect: {CASE['suspect']['name']}. Control: {CASE['control']['name']}.")
    suspect: Counter[str] = Counter()
    control: Counter[str] = Counter()
    step = max(4, CASE["suspect"]["at_once"])
    for sent in range(0, CASE["answers"], step):
        for name, outcomes in ("suspect", suspect), ("control", control):
            shapes = CASE[name]["requests"]
            requests = [shapes[at % len(shapes)] for at in range(sent, sent + step)]
            with ThreadPoolExecutor(CASE[name]["at_once"]) as pool:
                for outcome, line in pool.map(functools.partial(attempt, url, name), requests):
                    outcomes[outcome] += 1
                    if outcome in ("wrong", "salad"):
                        print(f"    {name}: {outcome} where this was expected: {line}")
            print(f"  {name}: " + ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items())))
        counts = [f"{wrong} of {right + wrong}" for right, wrong in map(right_and_wrong, (suspect, control))]
        found = f"{counts[0]} suspect answers went wrong, against {counts[1]} in the control"
        if (salads := suspect["salad"] + control["salad"]) >= LEAST_SALADS:
            return f"{found}; {salads} turned to token salad"
        if evidence(suspect, control) >= 1 / FALSE_ALARMS:
            return found
        if step + sent in (suspect["unanswered"], control["unanswered"]):
            break
    for name, outcomes in ("suspect", suspect), ("control", control):
        if 3 * sum(right_and_wrong(outcomes)) < sum(outcomes.values()):
            raise Untested(f"too few {name} answers could be judged; most were {outcomes.most_common(1)[0][0]}")
    if 2 * control["right"] < right_and_wrong(control)[1]:
        raise Untested(f"{found}, so this model can't do the task or the fault is in both arms")
    if salads or evidence(suspect, control) > 1:
        raise Untested(f"{found}, and {salads} turned to token salad, which may be chance; run it again")
    return None


if __name__ == "__main__":
    sys.exit(main(CASE, __doc__, reproduce))
