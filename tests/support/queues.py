"""Capacity steps made up by arithmetic: one server that takes requests in turn."""

from support import tiny

from firedamp.commands.capacity import step_plan
from firedamp.judge.capacity.conclusion import conclude
from firedamp.judge.capacity.search import next_rate
from firedamp.judge.capacity.step_result import read_step
from firedamp.judge.columns import Columns
from firedamp.record.capacity import SearchHistory
from firedamp.record.search_folder import step_name
from firedamp.runner.preparation import Prepared
from firedamp.spec.command_options import Search
from firedamp.spec.objectives import Objective

SEARCH = Search(first_rate=4.0, step_s=20.0, warm_up_s=5.0)
LOOSE = Objective(first_token_s=60.0)


def served(rate, capacity, decode_s=0.2):
    """The fields of each request of a step."""
    free_s = 0.0
    for index in range(round(rate * (SEARCH.warm_up_s + SEARCH.step_s))):
        due_s = index / rate
        free_s = max(free_s, due_s) + 1 / capacity
        yield {
            "phase": "warm-up" if due_s < SEARCH.warm_up_s else "measured",
            "prompt_tokens": 500,
            "sent_s": due_s,
            "first_token_s": free_s - due_s,
            "last_token_s": free_s - due_s + decode_s,
            "total_s": free_s - due_s + decode_s,
            "server_output_tokens": 64,
            "finish_reason": "length",
        }


def reading(rate, at=0, *, capacity=10, objective=LOOSE, every=1, flaw=None, decode_s=0.2, **fields):
    """`flaw` changes one request in `every`; it is a dict, or a function of the rate that gives one."""
    journal, stopped_early = fields.pop("journal", []), fields.pop("stopped_early", False)
    stated = tiny.manifest(scenario=tiny.scenario(objectives=[objective]), floor="off", **fields)
    run = step_plan.at_rate(Prepared(step_plan.shaped(stated, SEARCH), None, []), SEARCH, rate, at).manifest
    changes = (flaw(rate) if callable(flaw) else flaw) or {}
    records = [
        tiny.record(**each | (changes if index % every == 0 else {}))
        for index, each in enumerate(served(rate, capacity, decode_s))
    ]
    rows, summary = Columns(tiny.judged(records, run).rows, run), tiny.summary(records, run, journal)
    return read_step(step_name(at), rows, summary, journal, stopped_early=stopped_early)


def search(settings=SEARCH, **target):
    readings = [reading(settings.first_rate, **target)]
    while rate := next_rate([each.step for each in readings], settings):
        readings.append(reading(rate, len(readings), **target))
    return conclude(readings, SearchHistory(search=settings, stopped=None))
