"""Reads Firedamp's /metrics as Prometheus would."""

import re
import urllib.request

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from firedamp.report.monitoring.metrics import Metrics
from firedamp.runner.events import Watcher


class Scrape:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def series(self, name, **labels):
        return [s for s in self.samples if s.name == f"firedamp_{name}" and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        """The sum of the series that match, of which there must be some."""
        found = self.series(name, **labels)
        assert found, (name, labels)
        return sum(sample.value for sample in found)


class Scraping(Watcher):
    """Learns the address from what a run says, and scrapes once as soon as it has."""

    def __init__(self):
        self.said = []
        self.url = None

    def say(self, message):
        self.said.append(message)
        if address := re.fullmatch(r"Metrics: (.*)", message):
            self.url = address[1]
            self.first = self.scrape()

    def scrape(self, headers=None):
        with urllib.request.urlopen(urllib.request.Request(self.url, headers=headers or {}), timeout=30) as response:
            return Scrape(response.read().decode())


class Recording(Metrics):
    def scrape(self):
        registry = CollectorRegistry()
        registry.register(self)
        return Scrape(generate_latest(registry).decode())

    def ended(self, summary, folder):
        self.before_the_end = self.scrape()
        super().ended(summary, folder)
