"""The metrics that `watch` adds to a run's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from prometheus_client.core import GaugeMetricFamily, Metric

from firedamp.judge.live import LiveCounts
from firedamp.report.monitoring.metrics import counter, gauge, info
from firedamp.spec.redaction import shown_url

LongResult = Literal["proved", "refused", "unproven", "failed"]


class NodeReading(NamedTuple):
    pool_tokens: int | None
    context_tokens: int | None
    version: str


@dataclass(eq=False)
class WatchState:
    """A collector for prometheus_client. Its dicts are replaced, never changed, since other threads read them."""

    url: str = ""
    model: str = ""  # as it was stated, so that an outage can't change it
    up: dict[str, bool] = field(default_factory=dict)
    nodes: dict[str, NodeReading] = field(default_factory=dict)  # the latest of each
    context_tokens: int | None = None  # that the target advertises
    changes: int = 0
    changed_at: float = 0.0
    long_probes: LiveCounts = field(default_factory=LiveCounts)
    last_long: LongResult | None = None  # the last that told anything
    recall_lost: bool = False
    budget_tokens: int = 0
    budget_left_tokens: int = 0

    def collect(self) -> Iterator[Metric]:
        nodes = self.nodes
        pools = {node: reading.pool_tokens for node, reading in nodes.items() if reading.pool_tokens}
        contexts = {node: reading.context_tokens for node, reading in nodes.items() if reading.context_tokens}
        small = any(pool < (contexts.get(node) or self.context_tokens or 0) for node, pool in pools.items())
        if self.url:
            yield info("watch", "What is being watched.", url=shown_url(self.url), model=self.model)
        yield gauge("watch_node_up", "Whether the node answered the last reading.", self.up, "node")
        yield gauge("watch_pool_tokens", "The KV pool that the node states.", pools, "node")
        yield gauge("watch_context_tokens", "The context that the node states.", contexts, "node")
        versions = GaugeMetricFamily("firedamp_watch_node_info", "The node's engine.", labels=["node", "version"])
        for node, reading in nodes.items():
            versions.add_metric([node, reading.version], 1)
        yield versions
        yield gauge(
            "watch_pool_below_context",
            "1 if a stated pool is under the context, or the last long probe was refused for its length.",
            small or self.last_long == "refused",
        )
        yield gauge(
            "watch_recall_lost",
            "1 while own codes come back far less often than before, or long probes come back without theirs.",
            self.recall_lost or self.last_long == "unproven",
        )
        changes = LiveCounts({("watch_config_changes",): self.changes})
        yield counter("watch_config_changes", "Readings in which a pool, context or version had changed.", changes)
        yield gauge("watch_last_change_timestamp_seconds", "When a reading last showed a change.", self.changed_at)
        yield counter("watch_long_probes", "Long probes.", self.long_probes, result=get_args(LongResult))
        yield gauge("watch_budget_tokens", "The most that it spends in any hour.", self.budget_tokens)
        yield gauge("watch_budget_left_tokens", "What the last hour has left of that.", self.budget_left_tokens)
