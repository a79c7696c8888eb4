"""Sets up those who watch a command beside its user: Prometheus and Grafana."""

import contextlib
import dataclasses
from collections.abc import Iterator

from prometheus_client.registry import Collector

from firedamp.report.monitoring.annotations import Annotator
from firedamp.report.monitoring.exporter import exporting
from firedamp.report.monitoring.grafana import Grafana
from firedamp.report.monitoring.metrics import Metrics
from firedamp.runner.events import Watchers
from firedamp.runner.options import Options


@contextlib.contextmanager
def observed(options: Options, *collectors: Collector) -> Iterator[Options]:
    """Yields the options with a watcher that tells them all."""
    with contextlib.ExitStack() as stack:
        watchers = [options.watcher]
        if options.metrics:
            watchers.append(metrics := Metrics())
            stack.enter_context(exporting(options.metrics, options.watcher, metrics, *collectors))
        if options.grafana is not None:
            annotator = Annotator(Grafana(options.grafana), options.watcher)
            watchers.append(stack.enter_context(contextlib.closing(annotator)))
        yield dataclasses.replace(options, watcher=Watchers(*watchers))
