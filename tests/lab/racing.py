"""What the tests of the races share: labs with a faultless model, fresh prompts, and streams that are under way."""

import itertools
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from lab.harness import Answer, document, eventually, running_lab

from firedamp.lab.tokens import Tokens, render

SEEDS = (1, 2)
# A busy machine may miss a window, so a trigger gets several tries.
TRIES = 12
_serials = itertools.count(1000)


def race_lab(defects, seed, flags="--prefill-nodes 1 --decode-nodes 1"):
    names = " ".join(f"--defect {name}" for name in defects)
    return running_lab(f"{names} --seed {seed} --miss-rate 0 --slip-rate 0 {flags}")


def fresh(word, tokens):
    """A text that shares no page with any other."""
    return f"File {next(_serials)}. " + document(word, tokens)


def ask(ticket):
    return f'Begin your answer with "{ticket}", then repeat the first lines.'


def count(text):
    return Tokens(render([("user", text)])).count


def middle(window):
    return (window.start_s + window.end_s) / 2


def shows(trigger):
    """Whether a trigger shows its symptom twice, which also proves that the lab outlives the first time."""
    return all(any(trigger() for _ in range(TRIES)) for _ in range(2))


def hides(trigger):
    """Whether a trigger shows nothing. It gets a second try, since a stall may push an event into a window."""
    return not (trigger() and trigger())


def check_needs_all(trigger, spoilers):
    assert shows(trigger)
    for spoiler in spoilers:
        assert hides(partial(trigger, **spoiler)), spoiler


def settle(lab):
    engines = [name for name in lab.nodes if name != "router"]
    eventually(lambda: not any(lab.metric(name, "num_running_reqs") for name in engines))


class Stream:
    """A streamed chat whose first token has come."""

    def __init__(self, lab, text, **fields):
        self._connection = lab.begin(text, stream=True, **fields)
        self._response = self._connection.getresponse()
        self.started_s = time.monotonic()

    def wait_until(self, age_s):
        time.sleep(max(self.started_s + age_s - time.monotonic(), 0))

    def hang_up(self):
        self._response.close()
        self._connection.close()

    def rest(self):
        try:
            return Answer(self._response.status, self._response.read().decode())
        finally:
            self.hang_up()


@contextmanager
def labs_by_seed(defects):
    """Two defective labs, and under None a healthy one."""
    with ExitStack() as stack:
        yield {seed: stack.enter_context(race_lab(defects if seed else [], seed or 0)) for seed in (*SEEDS, None)}
