#!/usr/bin/env python3
"""Reproduces a race that Firedamp, a tester for LLM inference services, found. It needs only Python 3.8 or later.

    python3 THIS_FILE [URL]

It plays the "events" below, each in a thread of its own: requests are sent, cancelled and retried at given times. Each
play has fresh random codes and lines, and each prompt asks for some of its own back. Another prompt's code in a reply
is proof even once, as is a cut answer or a hang. Wrong answers and errors count only if they are far commoner than in
a control, which sends the same requests one at a time. Only counts and the prompts' own codes are printed, never a
reply's text.

This file holds no value that may be a secret. It reads keys, and the header and body values listed under "hidden",
from environment variables. A body value is JSON, or else text.
It honours HTTP_PROXY, HTTPS_PROXY and NO_PROXY.

Exit status: 1 the fault showed, 0 it didn't, 2 it could not be tested.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import random
import re
import socket
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from firedamp.report.repro.script_connection import Untested, connect
from firedamp.report.repro.script_grading import grade
from firedamp.report.repro.script_parts import body_of, fresh_code, fresh_lines, headers_of, main
from firedamp.report.repro.script_transcript import Transcript

CASE: dict[str, Any] = {}

FALSE_ALARMS, IN_DOUBT, PROMISING = 2e-4, 0.02, 0.26
MOST_PLAYS, VARIED_PLAYS = 150, 50
JITTER_S, MISSES_AFTER_A_HIT = 0.06, 3
CONTROLS = "one at a time", "with nothing shared"
MOST_REPLY_BYTES = 32 << 20
SLOW_READ_PAUSE_S, CATCHING_UP_S = 0.5, 0.02  # a read gives one chunk, however many have come
issued: set[str] = set()  # every code that has been sent


class Prompt:
    """One request's body, filled in with fresh text. Prompts that are given the same `shared` have its prefixes."""

    def __init__(self, request: dict[str, Any], shared: dict[str, tuple[str, list[str]]]) -> None:
        self.request, self._shared = request, shared
        self._own: tuple[str, list[str]] = fresh_code(8), []
        self.ticket, needle = fresh_code(8), fresh_code(8)
        # With no spaces, as Firedamp sent it: a router may balance by size.
        text = json.dumps(body_of(request, CASE["tenants"][request["tenant"]]), separators=(",", ":"))
        text = re.sub(r"<lines (\d+) to (\d+) of ([^>]+)>", self._lines_as_json, text)
        text = re.sub(r"<address (\d+) of ([^>]+)>", lambda blank: self._line(blank[2], int(blank[1]))[:8], text)
        text = re.sub(r"<code of ([^>]+)>", lambda blank: self._document(blank[1])[0], text)
        self.text = text.replace("<ticket>", self.ticket).replace("<needle>", needle)
        self.asked = [self._line(title, at) for title, at in request["asked"]]
        issued.update([self.ticket, needle, *(self._document(title)[0] for title in request["owners"])])

    def _document(self, title: str) -> tuple[str, list[str]]:
        return self._own if title == "own" else self._shared.setdefault(title, (fresh_code(8), []))

    def _line(self, title: str, at: int) -> str:
        code, lines = self._document(title)
        lines += fresh_lines(CASE["tenants"][self.request["owners"][title]]["block"], code, at + 1 - len(lines))
        return lines[at]

    def _lines_as_json(self, blank: re.Match[str]) -> str:
        self._line(blank[3], int(blank[2]))
        return "".join(line + "\\n" for line in self._document(blank[3])[1][int(blank[1]) : int(blank[2]) + 1])


class Call(Transcript):
    """One request that is sent, and its reply so far."""

    def __init__(self, prompt: Prompt) -> None:
        super().__init__()
        self.prompt, self.status, self.id = prompt, 0, f"race-{fresh_code(6)}"
        self.reached: dict[str, threading.Event] = {
            stage: threading.Event() for stage in ("sent", "answering", "ended")
        }
        self.stalls = self.is_cancelled = self.is_silent = False
        self._socket: socket.socket | None = None

    def cancel(self) -> None:
        self.reached["sent"].wait()
        self.is_cancelled = not self.reached["ended"].is_set()
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def send(self, url: str, session: dict[str, str]) -> None:
        request, body = self.prompt.request, self.prompt.text.encode()
        tenant = CASE["tenants"][request["tenant"]]
        try:
            headers = {**session, **headers_of(tenant), "Content-Length": str(len(body)), "X-Request-Id": self.id}
            connection, asked = connect(url, request["path"], headers, CASE["ca_pem"])
            self._socket = connection.sock
            connection.sock.settimeout(CASE["patience_s"])
            self.reached["sent"].set()
            with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
                try:
                    with contextlib.suppress(ConnectionError):  # a server may refuse before the upload ends
                        connection.request("POST", asked, body[: len(body) // 2] if self.stalls else body, headers)
                    self._read(connection.getresponse())
                except socket.timeout:  # noqa: UP041 - it is no TimeoutError before Python 3.10
                    self.is_silent = True
        finally:
            for stage in self.reached.values():
                stage.set()
        if self.status in (401, 403, 407):
            raise Untested(f"the key of {request['tenant']} is missing or was rejected; put it in ${tenant['key_env']}")

    def _read(self, response: http.client.HTTPResponse) -> None:
        self.status, whole, rest, resumed_at = response.status, bytearray(), b"", -math.inf
        while len(whole) < MOST_REPLY_BYTES and (data := response.read1(1 << 16)):
            whole += data
            *lines, rest = (rest + data).split(b"\n")
            for line in (line for line in lines if line.startswith(b"data:")):
                self.take(line[5:], 0)
            if re.search(rb"\ndata: ?\[DONE\]", whole[-32:]):
                break
            if self.text:
                self.reached["answering"].set()
                if self.prompt.request["slow_reader"] and time.monotonic() - resumed_at > CATCHING_UP_S:
                    time.sleep(SLOW_READ_PAUSE_S)
                    resumed_at = time.monotonic()
        self.take(rest[5:] if rest.startswith(b"data:") else bytes(whole), 0)

    @property
    def is_answered(self) -> bool:
        return self.status == 200 and bool(self.finish_reason) and not self.error

    @property
    def is_served(self) -> bool:
        is_too_long = self.prompt.request["at_the_limit"] and self.status in range(400, 500)
        return bool(self.is_answered or self.is_cancelled or is_too_long)

    def leak(self) -> str | None:
        text = "\n".join([self.text, self.error, *self.choices.values()]).lower()
        marks = [code for code in re.findall(r"(?=((?:\d[a-z]){8}))", text) if code in issued]
        marks += [word for tenant in CASE["tenants"].values() for word in tenant["block"]["words"] if word in text]
        return next((f"holds {mark} from another prompt" for mark in marks if mark not in self.prompt.text), None)

    def flaw(self) -> str | None:
        """Says what is wrong with the reply, if that is the symptom which is looked for."""
        request, symptom = self.prompt.request, CASE["symptom"]
        if self.is_cancelled:
            return None
        if symptom == "hang" and self.is_silent:
            return f"was silent for {CASE['patience_s']} s"
        if symptom == "error" and not self.is_served and self.status not in range(400, 500):
            return f"failed, with HTTP {self.status or '-'}"
        written = self.counts()[2]
        is_short = written < request["least_tokens"] or not (written or self.text.strip())
        if symptom == "false_success" and self.is_answered and self.finish_reason == "stop" and is_short:
            return "was cut short, and marked as finished"
        judged = {"wrong_answer": ("wrong", "garbled"), "garbled_answer": ("garbled",)}.get(symptom, ())
        outcome = self.is_answered and judged and (self._of_call() if request["calls"] else self._of_text())
        return f"was {outcome}" if outcome in judged else None

    def _of_call(self) -> str:
        """The arguments must be one JSON object, with the ticket and the line that was asked for."""
        try:
            arguments = json.dumps(json.loads(self.arguments or "{}"))
        except ValueError:
            return "garbled"
        return "right" if self.prompt.ticket in arguments and self.prompt.asked[0][10:-1] in arguments else "wrong"

    def _of_text(self) -> str:
        """Models slip on a line, or miss a ticket. Salad, or both at once, is unlike them."""
        request, asked = self.prompt.request, self.prompt.asked
        was_cut = self.finish_reason == "length" or request["may_stop_anywhere"]
        was_cut |= self.counts()[2] >= request["body"].get("max_output_tokens", math.inf)
        answers = [re.sub(r"(?s)^.*</think>|<think>.*", "", each) for each in self.choices.values()] or [""]
        grades = [grade(answer, asked, was_cut) for answer in answers] if asked else []
        has_ticket = any(self.prompt.ticket in answer.lower() for answer in answers)
        outcomes = {outcome for _, outcome in grades} - {"right"}
        if not outcomes and (has_ticket or any(lines for lines, _ in grades)):
            return "right"
        lacks_ticket = asked and self.prompt.ticket in self.prompt.text and not has_ticket
        return "garbled" if "salad" in outcomes or lacks_ticket else "wrong"


def play(url: str, events: list[dict[str, Any]], *, shares: bool = True) -> dict[str, Call]:
    shared: dict[str, tuple[str, list[str]]] = {}
    calls: dict[str, Call] = {}
    for event in (event for event in events if "send" in event):
        if first := calls.get(event.get("retry_of", "")):
            prompt = first.prompt if shares else Prompt(first.prompt.request, {})
        else:
            prompt = Prompt(event.get("request") or CASE["requests"][event["send"]], shared if shares else {})
        calls[event["send"]] = Call(prompt)
    for event in (event for event in events if event.get("in_upload")):
        calls[event["cancel"]].stalls = True
    session = {CASE["session_header"]: fresh_code(8)} if CASE["session_header"] and "request" not in events[0] else {}
    start = threading.Barrier(len(events))

    def perform(event: dict[str, Any]) -> None:
        start.wait()
        if anchor := event.get("after") or event.get("cancel"):
            calls[anchor].reached[event.get("stage", "sent")].wait()
        time.sleep(event.get("wait", 0))
        if "send" in event:
            calls[event["send"]].send(url, session)
        else:
            calls[event["cancel"]].cancel()

    with ThreadPoolExecutor(len(events)) as threads:
        list(threads.map(perform, events))
    return calls


def in_turn(sends: list[dict[str, Any]], at_once: int = 1) -> list[dict[str, Any]]:
    """Makes each request wait for the end of an earlier one."""
    events = [{name: send[name] for name in send.keys() & {"send", "retry_of", "request"}} for send in sends]
    for at in range(at_once, len(events)):
        events[at].update(after=events[at - at_once]["send"], stage="ended")
    return events


def chance(played: list[bool], control: list[bool]) -> float:
    """Fisher's exact test: the chance that so many of the hits fall to the episode, were the two alike."""
    hits = sum(played) + sum(control)
    ways = sum(math.comb(len(played), k) * math.comb(len(control), hits - k) for k in range(sum(played), hits + 1))
    return ways / math.comb(len(played) + len(control), hits)


def first_flaw(calls: dict[str, Call]) -> str | None:
    watched = [name for name in calls if name in CASE["watched"] or not CASE["watched"]]
    return next(
        (f"the reply to {name} ({calls[name].id}) {flaw}" for name in watched if (flaw := calls[name].flaw())), None
    )


def jittered(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    waits_s = [event.get("wait", 0) for event in events]
    moved_s = [abs(wait_s + random.uniform(-1, 1) * (JITTER_S + wait_s / 4)) for wait_s in waits_s]
    return [{**event, "wait": random.choice((waits_s[at], moved_s[at]))} for at, event in enumerate(events)]


def attempt(url: str, hits: dict[str, list[bool]], least_plays: int) -> str | None:
    """Plays the episode until there is evidence of the fault, and for longer while that is in doubt.

    `hits` says which plays of each arm went wrong, those of an earlier attempt included. The stated waits suited
    another client on another machine, so later plays vary them, and keep those that hit.
    """
    control = in_turn([event for event in CASE["events"] if "send" in event])
    answered, by_chance, earlier = 0, 1.0, len(hits["played"])
    events, tries_left = CASE["events"], CASE["plays"]
    while (count := len(hits["played"]) - earlier) < least_plays or (by_chance <= PROMISING and count < MOST_PLAYS):
        if not tries_left:
            events, tries_left = jittered(CASE["events"]), 1
        calls = play(url, events)
        for name, call in calls.items():
            if leak := call.leak():
                return f"the reply to {name} ({call.id}) {leak}"
        answered += all(call.is_served for call in calls.values())
        hits["played"].append(bool(flaw := first_flaw(calls)))
        tries_left = max(tries_left - 1, MISSES_AFTER_A_HIT if flaw else 0)
        print(f"  play {count + 1}: {flaw or 'nothing wrong'}")
        if flaw and CASE["symptom"] in ("false_success", "hang"):
            return flaw
        while any(hits["played"]) and len(hits["one at a time"]) < len(hits["played"]):
            hits["one at a time"].append(bool(first_flaw(play(url, control))))
            if hits["one at a time"][-1]:
                hits["with nothing shared"].append(bool(first_flaw(play(url, control, shares=False))))
        by_chance, name = min((chance(hits["played"], hits[name]), name) for name in CONTROLS)
        if by_chance <= FALSE_ALARMS:
            counts = [f"{sum(hits[arm])} of {len(hits[arm])}" for arm in ("played", name)]
            return f"{counts[0]} plays went wrong, against {counts[1]} sent {name}"
    if by_chance <= IN_DOUBT:
        raise Untested(
            f"{sum(hits['played'])} of {earlier + count} plays went wrong, which may be chance; run it again"
        )
    if 2 * answered < count:
        raise Untested(f"only {answered} of {count} plays had all their requests answered")
    if 2 * sum(hits["with nothing shared"]) > earlier + count:
        raise Untested("most plays went wrong, and so did their controls: the model, or a fault that needs no race")
    return None


def reproduce(url: str) -> str | None:
    if not play(url, [{"send": "plain", "request": CASE["plain"]}])["plain"].is_answered:
        raise Untested("the target did not answer a plain request")
    try:
        return attempt_twice(url)
    except Untested as error:
        if CASE["symptom"] in ("error", "hang") and str(error).startswith("cannot reach"):
            return "the target went down"
        raise


def attempt_twice(url: str) -> str | None:
    hits: dict[str, list[bool]] = defaultdict(list)
    if found := attempt(url, hits, CASE["plays"]):
        return found
    fill = CASE["fill"]
    print(f"Filling the caches with {fill['count']} prompts of {fill['request']['tokens']:,} tokens, to try again.")
    play(url, in_turn([{"send": str(at), "request": fill["request"]} for at in range(fill["count"])], at_once=4))
    return attempt(url, hits, CASE["plays"] + VARIED_PLAYS)


if __name__ == "__main__":
    sys.exit(main(CASE, __doc__, reproduce))
