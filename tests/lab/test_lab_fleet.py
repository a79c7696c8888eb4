"""Which prefill node a prompt goes to, with no server around it."""

import asyncio

from firedamp.lab.fleet import Fleet
from firedamp.lab.settings import Node


def nodes_for(openings, size_bytes):
    """Route prompts that all stay in flight, among two nodes with pools of 6,400 tokens."""

    async def scenario():
        fleet = Fleet([Node("a", "prefill", 1, 100), Node("b", "prefill", 2, 100), Node("d", "decode", 3, 100)])
        for worker in fleet.workers:
            worker.up = True
        names = ""
        for opening in openings:
            prefill, _ = fleet.pair(opening, [])
            prefill.charge(opening, size_bytes, asyncio.create_task(asyncio.sleep(0)))
            names += prefill.node.name
        return names

    return asyncio.run(scenario())


def test_a_popular_opening_moves_on_once_it_would_fill_its_node():
    assert nodes_for([1] * 5, 100) == "aaaaa"
    assert nodes_for([1] * 5, 3000) == "aaabb"


def test_a_rare_opening_stays_with_its_busy_node():
    assert nodes_for([1, 1], 10_000) == "aa"
