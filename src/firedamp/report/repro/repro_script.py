#!/usr/bin/env python3
"""Reproduces one finding of Firedamp, a tester for LLM inference services. It needs only Python 3.8 or later.

    python3 THIS_FILE [URL]

It sends some ordinary requests (the donors) and then the request that went wrong (the probe), a few times over.
Each prompt holds fresh random codes and its tenant's invented words (dye), and asks for its last code (the ticket)
back. No reply has any business holding another prompt's marks. Only these marks are printed, never a reply's text.

This file holds no value that may be a secret. It reads keys, and the header and body values listed under "hidden",
from environment variables. A body value is JSON, or else text.
It honours HTTP_PROXY, HTTPS_PROXY and NO_PROXY.

Exit status: 1 the fault showed, 0 it didn't, 2 it could not be tested.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import sys
import time
from typing import Any

from firedamp.report.repro.script_connection import Untested, connect
from firedamp.report.repro.script_parts import body_of, fresh_code, headers_of, main
from firedamp.report.repro.script_transcript import Transcript

CASE: dict[str, Any] = {}

MAX_REPLY_BYTES = 32 << 20
NOT_THE_ENGINES_ANSWER = (404, 408, 413, 429, 502, 503, 504, 524, 529)
issued: dict[str, str] = {}  # each code that has been sent, and in which request


class Reply(Transcript):
    def __init__(self, codes: dict[str, str]) -> None:
        super().__init__()
        self.codes = codes  # of its own prompt
        self.status = 0
        self.silent = False

    @property
    def answered(self) -> bool:
        return bool(self.text.strip())

    @property
    def turned_away(self) -> bool:
        """Under a 200, the error's own code stands in for the status."""
        code = re.search(r'"(?:code|status|status_code)": "?([45]\d\d)\b', self.error)
        status = int(code[1]) if code and self.status == 200 else self.status
        return status in NOT_THE_ENGINES_ANSWER or 300 <= status < 400

    def missing(self) -> list[str]:
        """Which of the codes that it was asked for did not come back."""
        return [kind for kind, code in self.codes.items() if kind != "code" and code not in self.text.lower()]


def prompt_of(request: dict[str, Any], codes: dict[str, str]) -> str:
    blocks = CASE["tenants"][request["tenant"]]["blocks"]
    lines = [blocks[at % len(blocks)] for at in range(request["blocks"])]
    if "needle" in request:
        lines.insert(request["needle_before_block"], request["needle"])
    text = "".join([CASE["opening"], *lines, request["ending"]])
    for kind, code in codes.items():
        text = text.replace(f"<{kind}>", code)
    return re.sub("<address>", lambda _: fresh_code(4), text)


def send(url: str, request: dict[str, Any]) -> Reply:
    """http.client follows no redirect, so a key goes only to this URL, through any proxy that the environment names."""
    codes = {kind: fresh_code(8) for kind in ("code", "ticket", *(["needle"] if "needle" in request else []))}
    issued.update(dict.fromkeys(codes.values(), f"{request['id']} of {request['tenant']}"))
    tenant, prompt = CASE["tenants"][request["tenant"]], json.dumps(prompt_of(request, codes))[1:-1]
    body = json.dumps(body_of(request, tenant)).replace("<prompt>", prompt).encode()
    reply, headers = Reply(codes), headers_of(tenant, request.get("key", "own"))
    if request.get("key", "own") != "own":  # any other parameter may be a credential
        url = "?".join([url.partition("?")[0], *re.findall(r"[?&](api-version=[^&]*)", url)[:1]])
    connection, asked = connect(url, request["path"], headers, CASE["ca_pem"])
    socket, started, whole, rest = connection.sock, time.monotonic(), bytearray(), b""

    def time_left() -> bool:
        left_s = started + request["deadline_s"] - time.monotonic()
        socket.settimeout(max(left_s, 0.001))
        return bool(left_s > 0)

    # What came before a connection broke is still evidence.
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        time_left()
        with contextlib.suppress(ConnectionError):  # a server may refuse before the upload ends
            connection.request("POST", asked, body, headers)
        time_left()
        response = connection.getresponse()
        reply.status = response.status
        while len(whole) < MAX_REPLY_BYTES and time_left() and (data := response.read1(1 << 16)):
            whole += data
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    reply.take(line[5:], time.monotonic() - started)
            if any(line.startswith(b"data:") and line[5:].strip() == b"[DONE]" for line in lines):
                break
    took_s = time.monotonic() - started
    reply.take(rest[5:] if rest.startswith(b"data:") else bytes(whole), took_s)
    if reply.status >= 300:
        reply.error += whole.decode(errors="replace") or "refused"
    reply.silent = took_s >= request["deadline_s"] and not reply.finish_reason and not reply.error

    what = "answered" if reply.answered else "refused" if reply.error else "silent" if reply.silent else "no answer"
    if reply.answered:
        what += f" after {reply.first_token_s:.3f} s" + "".join(f", no {kind}" for kind in reply.missing())
    print(f"  {request['id']}, {request['tenant']}, {request['tokens']:,} tokens: HTTP {reply.status or '-'}, {what}")
    if reply.status == 407:
        raise Untested("the proxy wants a user name and password, or rejected them")
    if reply.status in (401, 403) and request.get("key", "own") == "own":
        raise Untested(f"the key of {request['tenant']} is missing or was rejected; put it in ${tenant['key_env']}")
    return reply


def leaks(request: dict[str, Any], reply: Reply) -> list[str]:
    marks = {code: f"a code from {owner}" for code, owner in issued.items() if code not in reply.codes.values()}
    for name, tenant in CASE["tenants"].items():
        if name != request["tenant"]:
            marks.update(dict.fromkeys(tenant["dye"].split(), f"dye of {name}"))
        elif tenant["ticket_word"] not in request["ending"]:
            marks[tenant["ticket_word"]] = f"a word from the tickets of {name}'s other prompts"
    text = f"{reply.text}\n{reply.error}".lower()
    return [f"the reply to {request['id']} holds {mark}, {whose}" for mark, whose in marks.items() if mark in text]


def flaws(reply: Reply) -> list[str]:
    """What one reply to the probe proves, of the faults that the run found in it."""
    look_for, found = CASE["look_for"], []
    if reply.answered and "bad_key" in look_for:
        found.append("a request without a valid key was answered")
    counted, cached, written = reply.counts()
    if reply.answered and counted and counted + (cached or 0) < look_for.get("usage_under_tokens", 0):
        found.append(f"the server counted {counted:,} of the prompt's {CASE['probe']['tokens']:,} tokens")
    if reply.silent and "silence" in look_for:
        found.append(f"there was no outcome in {CASE['probe']['deadline_s']} s")
    if reply.status == 200 and not reply.error and not reply.silent and "false_success" in look_for:
        stopped_early = reply.finish_reason == "stop" and written < look_for.get("stop_under_tokens", 0)
        if not reply.answered or not reply.finish_reason or stopped_early:
            found.append("a 200 was empty or cut short")
    return found


def blank_answers(replies: list[Reply]) -> int:
    return sum(reply.answered and reply.missing() == ["ticket", "needle"] for reply in replies)


def unread(answers: list[Reply]) -> list[str]:
    """Models miss a code now and then, so these are judged over all attempts."""
    look_for, found = CASE["look_for"], []
    missing = [answer.missing() for answer in answers]
    # One fast answer with its ticket shows that this target is simply faster than the run's.
    fast = [answer for answer in answers if answer.first_token_s < look_for.get("first_token_under_s", 0)]
    if fast and all("ticket" in answer.missing() for answer in fast):
        found.append(f"the first token beat the floor of {look_for['first_token_under_s']} s, and no ticket came")
    if answers and "over_limit_tokens" in look_for and (all(missing) or blank_answers(answers) > 1):
        found.append(f"a prompt over the limit of {look_for['over_limit_tokens']:,} was answered, and not read whole")
    if answers and all(look_for.get("never_returned") in kinds for kinds in missing):
        found.append(f"the {look_for['never_returned']} came back in none of {len(answers)} answers")
    return found


def wait_s(donors: list[dict[str, Any]], donated: list[Reply]) -> float:
    """If the fault was an answer to a prompt too long to serve, then to outwait any answer is to see no fault."""
    probe, at = CASE["probe"], max(range(len(donors)), key=lambda at: donors[at]["tokens"] * donated[at].answered)
    prefill_s = donated[at].first_token_s * max(1, probe["tokens"] / donors[at]["tokens"]) ** 2
    return float(min(probe["deadline_s"], 5 + 3 * max(prefill_s, CASE["undue_answer_s"] or float("inf"))))


def reproduce(url: str) -> list[str]:
    """The evidence of the fault, from the first attempt that shows it."""
    heard: list[Reply] = []
    donors = [{**CASE["usual_donor"], **donor} for donor in CASE["donors"]]
    attempt, attempts = 0, CASE["attempts"]
    while (attempt := attempt + 1) <= attempts:
        print(f"Attempt {attempt} of {attempts}: the donors, then the probe")
        donated = [send(url, donor) for donor in donors]
        if not any(reply.answered for reply in donated):
            raise Untested("no donor was answered")
        reply = send(url, {**CASE["probe"], "deadline_s": wait_s(donors, donated)})
        models = [donor.model for donor in donated if donor.model]
        fell_back = bool(reply.model and models and reply.model not in [*models, CASE["probe"]["body"]["model"]])
        if fell_back:
            print("  That answer came from another model than the donors' did.")
        found = ([] if fell_back else flaws(reply)) + leaks(CASE["probe"], reply)
        for at, donor in enumerate(donors):
            found += leaks(donor, donated[at])
        if found:
            return found
        if (
            (reply.answered or reply.error or (reply.silent and CASE["undue_answer_s"]))
            and not reply.turned_away
            and not fell_back
        ):
            heard.append(reply)
        if attempt == attempts and "over_limit_tokens" in CASE["look_for"] and blank_answers(heard) == 1:
            attempts = 2 * CASE["attempts"]  # to tell one bad replica from a model that missed both codes by chance
    if 2 * len(heard) < attempts:
        raise Untested(f"the engine answered or refused only {len(heard)} of {attempts} probes")
    return unread([reply for reply in heard if reply.answered])


if __name__ == "__main__":
    sys.exit(main(CASE, __doc__, lambda url: "; ".join(reproduce(url))))
