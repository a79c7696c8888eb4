"""An engine's Prometheus metrics, under SGLang's names."""

from collections.abc import Iterator, Mapping

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from firedamp.lab.settings import MODEL_NAME


class _Snapshot(Collector):
    def __init__(self, values: Mapping[str, float]) -> None:
        self._values = values

    def collect(self) -> Iterator[Metric]:
        for name, value in self._values.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, name.rpartition(":")[2].replace("_", " "), labels=["model_name"])
            family.add_metric([MODEL_NAME], value)
            yield family


def expose(values: Mapping[str, float], prefix: str = "sglang:") -> web.Response:
    """Names that end in `_total` are counters, and the rest gauges."""
    registry = CollectorRegistry()
    registry.register(_Snapshot({prefix + name: value for name, value in values.items()}))
    return web.Response(body=generate_latest(registry), headers={"Content-Type": "text/plain; version=0.0.4"})
