"""The chart and cluster/, against a real API server. No pod runs here; test_pods.py does that."""

import copy
import json
import re
import secrets
from importlib.metadata import version

import pytest
import typer
from ruamel.yaml import YAML
from support.components import shared_data
from support.kubernetes import until
from support.pods import CHART, ROOT

from firedamp.cli.app import app
from firedamp.spec.plan import load_plan
from firedamp.spec.scenario import load_scenario
from firedamp.spec.target import load_target

pytestmark = pytest.mark.real

URL = "http://llm.test:8000"
SETS = {"api_version": "leaderworkerset.x-k8s.io/v1", "resource": "leaderworkersets", "name": "prefill"}
PODS = [{"role": "prefill", "selector": "role=prefill", "workload": SETS}]
CHAOS = {"enabled": True}
ON = {"enabled": True}
MODES = {
    "default": {},
    "game day": {"scenario": "soak", "plan": "game-day", "chaos": CHAOS, "lab": {"defects": ["handoff-death"]}},
    "inline": {
        "target": {"url": URL, "context_tokens": 1048576, "kubernetes": {"pods": PODS}},
        "scenario": "tenants: [{name: no}]\nphases: [{name: only, requests: 5, concurrency: 1}]\n",
        "plan": {"faults": [{"kind": "kill", "role": "prefill", "process": "scheduler"}]},
        "chaos": {"enabled": True, "exec": True, "namespace": "default"},
        "keys": [{"env": "KEY_A", "secret": "keys", "key": "a"}],
        "args": ["--duration=10m", "--label", "build=7"],
        "ray": {"mode": "none", "drivers": 2},
    },
    "check": {"mode": "check", "target": URL, "schedule": "0 3 * * *", "timeZone": "Etc/UTC"},
    "capacity": {"mode": "capacity", "target": URL, "plan": "saturate-kv", "results": {"existingClaim": "mine"}},
    "watch": {"mode": "watch", "target": URL, "serviceMonitor": ON, "prometheusRule": ON, "dashboards": ON},
    "locust": {"mode": "locust", "target": URL, "scenario": "soak", "metrics": ON},
    "kuberay": {"target": URL, "ray": {"mode": "kuberay", "kuberay": {"workers": 3}}, "networkPolicy": ON},
    "none": {"mode": "none"},
}


def documents(text):
    return [document for document in YAML(typ="safe").load_all(text) if document]


def listed(objects):
    """Not as a List, whose fields kubectl would check itself instead of asking the server."""
    return "\n".join(map(json.dumps, objects))


def of_kind(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def pod_templates(node):
    if isinstance(node, dict) and "containers" in node.get("spec", {}):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from pod_templates(child)


def as_pods(objects):
    """Pod Security is enforced on pods alone. It only warns of the objects that would make them."""
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": f"pod-{at}"}, "spec": pod["spec"]}
        for at, pod in enumerate(pod_templates(objects))
    ]


def new_namespace(cluster):
    name = f"chart-{secrets.token_hex(3)}"
    metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    cluster.kubectl("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    return name


def any_schema(kind):
    """Stands in for a definition of the Prometheus operator's, so its fields go unchecked."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


class Chart:
    """The chart in a namespace that enforces `restricted`."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = new_namespace(cluster)
        self._rendered = {}

    def helm(self, *command, values, **options):
        return self.cluster.helm(*command, CHART, "-n", self.namespace, "-f", "-", stdin=values, **options)

    def render(self, values):
        if (key := json.dumps(values)) not in self._rendered:
            self._rendered[key] = documents(self.helm("template", "firedamp", values=values).stdout)
        return copy.deepcopy(self._rendered[key])

    def dry_run(self, objects, **options):
        """Objects that name no namespace go to ours."""
        for item in objects:
            item["metadata"].setdefault("namespace", self.namespace)
        return self.cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=listed(objects), **options)


@pytest.fixture(scope="module")
def chart(cluster):
    """Applies, and does not create: a worker may leave this module and come back to it, with the same cluster."""
    cluster.kubectl("apply", "--server-side", "-f", shared_data("crds/kuberay/ray.io_rayclusters.yaml"))
    stand_ins = listed([any_schema("ServiceMonitor"), any_schema("PrometheusRule")])
    cluster.kubectl("apply", "--server-side", "-f", "-", stdin=stand_ins)
    kinds = "rayclusters,servicemonitors,prometheusrules"
    until(lambda: not cluster.kubectl("get", kinds, check=False).returncode, 30, "the definitions")
    return Chart(cluster)


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_passes_lint_and_a_dry_run_with_restricted_enforced(chart, mode):
    assert "0 chart(s) failed" in chart.helm("lint", "--strict", values=MODES[mode]).stdout
    objects = chart.render(MODES[mode])
    pods = as_pods(objects)
    assert chart.dry_run(objects + pods).stdout.count("(server dry run)") == len(objects + pods)
    for pod in pods:
        labels, spec = pod["metadata"]["labels"], pod["spec"]
        component = labels["app.kubernetes.io/component"]
        assert labels.get("firedamp/tester") == (None if component.startswith("lab-") else "true")
        needs_api = component in ("run", "guardian", "close") and mode in ("default", "game day", "inline")
        assert (spec["automountServiceAccountToken"], "serviceAccountName" in spec) == (needs_api, needs_api)


def test_a_pod_that_breaks_restricted_is_refused(chart):
    pods = as_pods(chart.render({"mode": "none", "securityContext": {"allowPrivilegeEscalation": True}}))
    assert 'violates PodSecurity "restricted' in chart.dry_run(pods, check=False).stderr


def test_the_stand_alone_ray_cluster_is_valid_and_a_broken_one_is_not(chart):
    objects = documents((ROOT / "cluster/raycluster.yaml").read_text())
    pods = as_pods(objects)
    assert [pod["metadata"]["labels"] for pod in pods] == [{"firedamp/tester": "true"}] * 2
    assert chart.dry_run(objects + pods).stdout.count("(server dry run)") == 4
    (broken,) = of_kind(objects, "RayCluster")
    broken["spec"]["workerGroupSpecs"][0]["replica"] = 2
    assert 'unknown field "spec.workerGroupSpecs[0].replica"' in chart.dry_run([broken], check=False).stderr


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "none"])
def test_firedamp_accepts_the_command_lines_and_files(chart, mode, tmp_path):
    objects = chart.render(MODES[mode])
    commands, parsed = typer.main.get_command(app).commands, {}
    for pod in pod_templates(objects):
        (container,) = pod["spec"]["containers"]
        if "firedamp" in container.get("command", []):
            name, *arguments = (word.replace("$(POD_IP)", "10.0.0.1") for word in container["args"])
            parsed[name] = commands[name].make_context(name, arguments).params
    flags = parsed[MODES[mode].get("mode", "run")]
    assert flags["yes"]

    (files,) = (item["data"] for item in of_kind(objects, "ConfigMap") if item["metadata"]["name"] == "firedamp-files")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    here = {name: str(value).replace("/etc/firedamp", str(tmp_path)) for name, value in flags.items() if value}
    assert here["target"] == str(tmp_path / "target.yaml")
    target = load_target(tmp_path / "target.yaml")
    scenario = load_scenario(here["scenario"]) if "scenario" in here else None
    plan = load_plan(here["chaos"]) if "chaos" in here else None
    assert bool(plan) == ("plan" in MODES[mode])
    if "chaos" in MODES[mode]:
        guardian, section = parsed["guardian"], target.kubernetes
        assert (section.context, section.namespace, section.journal) == (
            "in-cluster",
            guardian["namespace"],
            guardian["journal"],
        )
    if mode == "inline":
        assert (scenario.tenants[0].name, target.context_tokens, *flags["api_key_env"]) == ("no", 1048576, "KEY_A")
    if mode == "default":
        assert (scenario.name, target.url) == ("smoke", f"http://firedamp-lab.{chart.namespace}.svc:8000")


@pytest.mark.parametrize("stack", ["sglang", "vllm", "llm-d", "dynamo"])
def test_an_example_target_loads_and_the_chart_takes_it(chart, stack):
    path = ROOT / f"cluster/targets/{stack}.yaml"
    assert [pods.role for pods in load_target(path).kubernetes.pods] == ["prefill", "decode"]
    objects = chart.render({"target": path.read_text(), "plan": "game-day", "chaos": CHAOS})
    assert {role["metadata"]["namespace"] for role in of_kind(objects, "Role")} == {"inference"}


def test_nothing_runs_twice_by_itself(chart):
    (job,) = of_kind(chart.render({}), "Job")
    (cron,) = of_kind(chart.render(MODES["check"]), "CronJob")
    assert cron["spec"]["concurrencyPolicy"] == "Forbid"
    for spec in job["spec"], cron["spec"]["jobTemplate"]["spec"]:
        assert (spec["backoffLimit"], spec["template"]["spec"]["restartPolicy"]) == (0, "Never")
    (same,), (other,) = (
        of_kind(chart.render(values), "Job") for values in ({"dashboards": ON}, {"lab": {"decode": 3}})
    )
    assert same["metadata"]["name"] == job["metadata"]["name"] != other["metadata"]["name"]


def test_dashboards_and_rules_are_those_of_the_repository(chart):
    objects = chart.render(MODES["watch"])
    (rules,) = of_kind(objects, "PrometheusRule")
    assert [rules["spec"]] == documents((ROOT / "dashboards/alerts.yaml").read_text())
    maps = [item["data"] for item in objects if "grafana_dashboard" in item["metadata"]["labels"]]
    assert maps == [{f"firedamp-{path.name}": path.read_text()} for path in sorted(ROOT.glob("dashboards/*.json"))]
    (monitor,), (service,) = of_kind(objects, "ServiceMonitor"), of_kind(objects, "Service")
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "firedamp-watch"


def test_the_network_policy_holds_every_ray_node_and_admits_only_them(chart):
    objects = chart.render(MODES["kuberay"])
    (policy,) = of_kind(objects, "NetworkPolicy")
    selector = policy["spec"]["podSelector"]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": selector}]}]
    labels = [pod["metadata"]["labels"] for pod in pod_templates(objects)]
    inside = {one["app.kubernetes.io/component"] for one in labels if selector["matchLabels"].items() <= one.items()}
    assert inside == {"run", "ray-head", "ray-worker"}


def test_every_mention_of_the_image_has_the_products_version(chart):
    text = json.dumps(chart.render({})) + (ROOT / "cluster/raycluster.yaml").read_text()
    assert set(re.findall(r'image"?: "?([^"\s]+)', text)) == {f"firedamp:{version('firedamp')}"}


def privileges(cluster, account, namespace):
    """All that `kubectl auth can-i --list` gives an account on resources, beyond asking about itself."""
    table = cluster.kubectl("auth", "can-i", "--list", "--no-headers", "--as", account, "-n", namespace).stdout
    rows = re.findall(r"^(\S+) +\[\] +\[(.*?)\] +\[(.*?)\]", table, re.MULTILINE)
    return {
        f"{verb} {resource} {names}".strip()
        for resource, names, verbs in rows
        for verb in verbs.split()
        if not resource.startswith("selfsubject")
    }


def test_privileges_grow_only_with_chaos_and_only_in_the_named_namespace(cluster):
    chart, named = Chart(cluster), new_namespace(cluster)
    run, guardian = (f"system:serviceaccount:{chart.namespace}:{name}" for name in ("firedamp", "firedamp-guardian"))
    target = {"url": URL, "kubernetes": {"namespace": named, "pods": PODS}}
    journal = f"firedamp.{chart.namespace}-journal"

    def install(**values):
        chart.helm("upgrade", "--install", "firedamp", values=values)

    def may_delete(namespace):
        return cluster.kubectl("auth", "can-i", "delete", "pods", "--as", run, "-n", namespace, check=False).stdout

    reading = {"get pods", "list pods"}
    install()
    assert (privileges(cluster, run, chart.namespace), privileges(cluster, run, named)) == (reading, set())
    assert may_delete(chart.namespace) == "no\n"

    install(target=target, chaos=CHAOS)
    scales = (
        "deployments.apps/scale",
        "statefulsets.apps/scale",
        "leaderworkersets.leaderworkerset.x-k8s.io/scale prefill",
    )
    scaling = {f"{verb} {what}" for verb in ("get", "patch") for what in (*scales, f"configmaps {journal}")}
    faulting = reading | scaling | {"delete pods", "create pods/eviction", "get replicasets.apps"}
    assert (privileges(cluster, run, named), privileges(cluster, guardian, named)) == (faulting, scaling)
    assert privileges(cluster, run, chart.namespace) == privileges(cluster, guardian, chart.namespace) == set()
    assert (may_delete(named), may_delete("default")) == ("yes\n", "no\n")

    cluster.kubectl("patch", "configmap", journal, "-n", named, "--as", run, "-p", '{"data": {"undo": "kept"}}')
    rule = {"apiGroups": ["chaos-mesh.org"], "resources": ["networkchaos"], "verbs": ["create"]}
    install(target=target, chaos=CHAOS | {"exec": True, "extraRules": [rule]})
    more = {"get pods/exec", "create pods/exec", "create networkchaos.chaos-mesh.org"}
    assert (privileges(cluster, run, named), privileges(cluster, guardian, named)) == (faulting | more, scaling)
    assert cluster.get("configmap", journal, "-n", named)["data"] == {"undo": "kept"}


def section(**keys):
    return {"url": URL, "kubernetes": {"namespace": "inference", "pods": PODS} | keys}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"chaoss": ON}, "additional properties 'chaoss'"),
        ({"chaos": {"enable": True}}, "additional properties 'enable'"),
        ({"chaos": {"enabled": "false"}}, "/chaos/enabled"),
        ({"mode": "soak"}, "/mode"),
        ({"lab": {"prefill": 0}}, "/lab/prefill"),
        ({"keys": [{"env": "KEY", "value": "sk-1"}]}, "/keys/0"),
        ({"target": "target.yaml"}, "--set-file target=FILE"),
        ({"plan": "gameday"}, "not a shipped one"),
        ({"plan": "game-day"}, "chaos.enabled=true"),
        ({"plan": "faults: [{kind: scale-down, role: prefill}]", "target": section()}, "chaos.enabled=true"),
        ({"plan": MODES["inline"]["plan"], "chaos": CHAOS}, "chaos.exec=true"),
        ({"chaos": {"exec": True}}, "need chaos.enabled=true"),
        ({"target": URL, "chaos": CHAOS}, "name the target's namespace"),
        ({"target": section(), "chaos": CHAOS | {"namespace": "other"}}, 'namespace is "inference", but'),
        ({"target": section(context="production")}, 'context is "production", but'),
        ({"target": section(journal="mine")}, 'journal is "mine", but'),
        ({"target": section(kubeconfig="/config")}, "kubeconfig can't be used"),
        ({"target": URL, "lab": {"defects": ["stale-pages"]}}, "there is no lab"),
        ({"args": ["--chaos=game-day"]}, "set plan"),
        ({"mode": "locust", "args": ["--headless"]}, "start it again for ever"),
        ({"mode": "watch", "schedule": "@daily"}, "watch is a Deployment"),
        ({"mode": "check", "plan": "saturate-kv"}, "check injects no faults"),
    ],
)
def test_bad_values_are_refused(chart, values, complaint):
    refused = chart.helm("template", "firedamp", values=values, check=False)
    assert refused.returncode
    assert complaint in refused.stderr
