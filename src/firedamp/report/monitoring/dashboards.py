"""Installs the dashboards that ship in `dashboards/`."""

import json
from collections.abc import Iterator

from firedamp.report.monitoring.grafana import Grafana, web_url
from firedamp.spec.loading import shipped_folder

LIBRARY = shipped_folder("dashboards")
ALERT_RULES = LIBRARY / "alerts.yaml"


def push(grafana: Grafana, folder_uid: str, docs_url: str | None = None) -> Iterator[tuple[str, str]]:
    """Yields the title and URL of each dashboard, once Grafana has it."""
    runbook = docs_url and f"{web_url(docs_url, '--docs-url')}/runbook.md"
    grafana.ensure_folder(folder_uid, folder_uid.capitalize())
    for path in sorted(LIBRARY.glob("*.json")):
        dashboard = json.loads(path.read_text())
        if runbook:
            link = {"title": "Runbook", "type": "link", "url": runbook, "icon": "doc", "targetBlank": True}
            link |= {"tags": [], "includeVars": False, "keepTime": False}
            dashboard["links"].append(dashboard["links"][0] | link)
        yield dashboard["title"], grafana.save_dashboard(dashboard, folder_uid)
