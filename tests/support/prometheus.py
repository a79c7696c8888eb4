"""A real Prometheus on loopback, with the shipped alert rules, and the dashboards' queries as Grafana sends them."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from urllib.parse import urlencode

from support.components import require
from support.runs import wait_until, write_yaml

from firedamp.report.monitoring.dashboards import ALERT_RULES, LIBRARY

_VARIABLES = {"$instance": ".+", "$__range": "30m", "$__rate_interval": "1m"}


def panels(name):
    return json.loads((LIBRARY / f"{name}.json").read_text())["panels"]


class Prometheus:
    def __init__(self, url, metrics_port):
        self._url, self.metrics_port = url, metrics_port
        self._began_at = time.time()

    def _get(self, route, **fields):
        with urllib.request.urlopen(f"{self._url}/api/v1/{route}?{urlencode(fields)}", timeout=60) as response:
            return json.load(response)["data"]

    def is_scraping(self):
        try:
            return bool(self.values("up"))
        except urllib.error.HTTPError as error:
            assert error.code == 503
            return False

    def values(self, query, *labels):
        """By these labels' values."""
        found = self._get("query", query=query)["result"]
        return {tuple(each["metric"].get(label) for label in labels): float(each["value"][1]) for each in found}

    def alerts(self):
        """Every one that has fired."""
        return {name for (name,) in self.values('max_over_time(ALERTS{alertstate="firing"}[1h])', "alertname")}

    def shown(self, target):
        """The numbers that a panel's query draws, by legend."""
        query = re.sub(r"\$\w+", lambda variable: _VARIABLES[variable[0]], target["expr"])
        if target["instant"]:
            found = [(each["metric"], [each["value"]]) for each in self._get("query", query=query)["result"]]
        else:
            span = {"start": self._began_at, "end": time.time(), "step": 0.5}
            found = [
                (each["metric"], each["values"]) for each in self._get("query_range", query=query, **span)["result"]
            ]
        return {
            _legend(target["legendFormat"], labels): numbers
            for labels, points in found
            if (numbers := [float(value) for _, value in points if value != "NaN"])
        }

    def dashboard(self, name):
        """What each panel shows, by its title. It is empty if any of its queries is."""
        shown = {}
        for panel in (panel for panel in panels(name) if panel["type"] != "text"):
            parts = [self.shown(target) for target in panel["targets"]]
            shown[panel["title"]] = {key: value for part in parts for key, value in part.items()} if all(parts) else {}
        return shown


def _legend(template, labels):
    return re.sub(r"{{(\w+)}}", lambda name: labels.get(name[1], ""), template).strip()


@contextlib.contextmanager
def prometheus(folder):
    """It scrapes `metrics_port` each second, from some seconds after its start: see `is_scraping`."""
    program, log = require(shutil.which("prometheus"), "prometheus"), folder / "prometheus.log"
    # Bound and not listening, so that no other test is given the port, while Firedamp can still take it.
    with socket.socket() as reserved, log.open("w") as output:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        job = {"job_name": "firedamp", "scrape_interval": "1s", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        config = write_yaml(folder / "prometheus.yaml", rule_files=[str(ALERT_RULES)], scrape_configs=[job])
        flags = f"--config.file={config}", f"--storage.tsdb.path={folder / 'tsdb'}", "--web.listen-address=127.0.0.1:0"
        with subprocess.Popen([program, *flags], stdout=output, stderr=output) as process:
            try:
                wait_until(lambda: "ready to receive" in log.read_text() or process.poll() is not None)
                address = re.search(r'msg="Listening on" address=(\S+)', log.read_text())
                assert address, log.read_text()
                yield Prometheus(f"http://{address[1]}", port)
            finally:
                process.kill()
