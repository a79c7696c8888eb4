"""A request that a decode node is generating for: its pages, and the tokens that each of its choices has yet to get."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from firedamp.lab.protocol import Chat
from firedamp.lab.reply import Reply
from firedamp.lab.stopping import Sampled


@dataclass(eq=False)
class Generation:
    chat: Chat
    reply: Reply
    prompt_tokens: int
    pages: list[int]
    # Has the model read the pages as they are now, and gives what is left of the budget for the choice with this index.
    sample: Callable[[int], Sampled]
    # By index, the choices that have not ended.
    pending: dict[int, Sampled]
    since_s: float = field(default_factory=time.monotonic)
