"""The files in dashboards/."""

import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML
from support.components import require, shared_data

from firedamp.report.monitoring.dashboards import ALERT_RULES, LIBRARY
from firedamp.report.monitoring.metrics import Metrics
from firedamp.report.monitoring.watch_metrics import WatchState

ROOT = Path(__file__).parents[2]
DASHBOARDS = {path.name: json.loads(path.read_text()) for path in sorted(LIBRARY.glob("*.json"))}
RULES = YAML(typ="safe").load(ALERT_RULES)["groups"][0]["rules"]


def validator(name, definition):
    path = shared_data(f"grafana-schema/{name}.jsonschema.json")
    return jsonschema.Draft7Validator(json.loads(path.read_text()) | {"$ref": f"#/definitions/{definition}"})


def test_the_committed_dashboards_are_what_the_generator_writes():
    assert runpy.run_path(str(LIBRARY / "generate.py"))["DASHBOARDS"] == DASHBOARDS
    assert list(DASHBOARDS) == ["game-day.json", "on-call.json", "soak.json"]


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_dashboard_fits_grafanas_schemas(name):
    whole, query = validator("dashboard", "Dashboard"), validator("prometheus", "Dataquery")
    options, custom = validator("timeseries", "Options"), validator("timeseries", "FieldConfig")
    reducing = validator("common", "ReduceDataOptions")
    dashboard = DASHBOARDS[name]
    whole.validate(dashboard)
    assert not whole.is_valid(dashboard | {"panels": [dashboard["panels"][0] | {"titel": "misspelt"}]})
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            query.validate(target)
        if panel["type"] == "timeseries":
            options.validate(panel["options"])
            custom.validate(panel["fieldConfig"]["defaults"]["custom"])
        if panel["type"] == "stat":
            reducing.validate(panel["options"]["reduceOptions"])


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_dashboard_uses_its_variable_and_shows_no_success_rate_and_nothing_green_without_data(name):
    dashboard = DASHBOARDS[name]
    assert dashboard["templating"]["list"][0].items() >= {"type": "datasource", "name": "datasource"}.items()
    for panel in dashboard["panels"]:
        assert panel["gridPos"]["x"] + panel["gridPos"]["w"] <= 24
        for target in panel.get("targets", []):
            assert panel["datasource"]["uid"] == "${datasource}"
            assert not re.search(r"/|vector\(", target["expr"])
        if panel["type"] == "stat":
            assert panel["fieldConfig"]["defaults"]["thresholds"]["steps"][0]["color"] != "green"


@pytest.mark.real
def test_the_rules_pass_their_promtool_cases():
    command = [require(shutil.which("promtool"), "promtool"), "test", "rules", LIBRARY / "alerts.test.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_a_rule_reads_metrics_that_exist_is_seen_to_fire_and_has_a_runbook_section(rule):
    families = [*Metrics().collect(), *WatchState(url="http://target").collect()]
    assert set(re.findall(r"firedamp_\w+", rule["expr"])) <= {s.name for family in families for s in family.samples}
    assert f'alertname="{rule["alert"]}"' in (LIBRARY / "alerts.test.yaml").read_text()
    page, _, anchor = rule["annotations"]["runbook_url"].rpartition("/")[2].partition("#")
    sections = [part.partition("\n") for part in (ROOT / "docs" / page).read_text().split("\n## ")]
    assert rule["alert"] in {title.lower().replace(" ", "-"): body for title, _, body in sections}[anchor]
