"""Sets up those who watch a command beside its user: Prometheus and Grafana."""

import contextlib
import dataclasses
from collections.abc import Iterator

from prometheus_client.registry import Collector

from firedamp.conduct.options import Options
from firedamp.report.annotations import Annotator
from firedamp.report.exporter import exporting
from firedamp.report.grafana import Grafana
from firedamp.report.metrics import Metrics
from firedamp.report.progress import Watchers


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
