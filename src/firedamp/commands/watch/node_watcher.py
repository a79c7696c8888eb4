"""Reads each reachable node's pool, context and version, and notices when they change."""

import asyncio
import time
from collections import deque

from firedamp.chaos.backends.pods import replicas
from firedamp.report.monitoring.watch_metrics import NodeReading, WatchState
from firedamp.runner.preparation import ask_node
from firedamp.spec.keys import Keys
from firedamp.spec.target import Target

# A router tells of whichever replica it asks, so a value that was seen in so many readings is no change.
_REMEMBERED = 20


class NodeWatcher:
    def __init__(self, state: WatchState) -> None:
        self._state = state
        self._seen: dict[tuple[str, str], deque[object]] = {}

    async def read(self, target: Target, keys: Keys) -> list[str]:
        """Returns each change in words. A node that is down, or that stops telling, has not changed."""
        nodes = await asyncio.to_thread(replicas.current, target)
        urls = {"target": target.url} | {n.name: n.url for n in nodes if n.url and n.url != target.url}
        # A rollout brings pods with new names, so a pod is compared with what its role has shown.
        roles = {node.name: f"the {node.role} pods" for node in nodes if node.replica}
        found = await asyncio.gather(*(_read(target, keys, url) for url in urls.values()))
        readings = dict(zip(urls, found, strict=True))
        changes = []
        for node, reading in readings.items():
            for name, value in reading._asdict().items() if reading else ():
                seen = self._seen.setdefault((roles.get(node, node), name), deque(maxlen=_REMEMBERED * len(urls)))
                if value and seen and value not in seen:
                    changes.append(f"the {name.removesuffix('_tokens')} of {node} went from {seen[-1]} to {value}")
                seen.extend([value] if value else [])
        self._state.up = {node: reading is not None for node, reading in readings.items()}
        known = {node: reading for node, reading in self._state.nodes.items() if node in urls}
        self._state.nodes = known | {node: reading for node, reading in readings.items() if reading}
        if changes:
            self._state.changes, self._state.changed_at = self._state.changes + 1, time.time()
        return changes


async def _read(target: Target, keys: Keys, url: str) -> NodeReading | None:
    found = await ask_node(target, keys, url)
    if not found or not (found.models or found.engine):
        return None
    return NodeReading(found.pool_tokens, found.context_tokens, keys.redact(found.version or ""))
