"""Writes the dashboards beside this file: python dashboards/generate.py"""

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
COLOURS = {
    "useful": "green",
    "refused": "yellow",
    "forbidden": "red",
    "unproven": "orange",
    "cancelled": "blue",
    "unsent": "purple",
    "lost": "dark-purple",
}
WHAT_TO_DO = """\
| If | Then |
|---|---|
| **An answer was forbidden** | Treat it as a leak of customers' text. Keep traffic off the deployment; if only \
long prompts are affected, have the gateway refuse them. Keep the run folder, and call security. |
| **Recall is lost** | Stale or corrupt KV looks like this. Drain the deployment, and run `firedamp check` on it. |
| **Output is corrupt** | The finding says what the wrong answers share. Switch that off, or drain the deployment. |
| **A pool is below the context** | Have the gateway refuse prompts beyond the pool, then grow the pool. |
| **The configuration changed** | Confirm that it was meant, and that the next long probe is proved. |
| **No useful answer** | Refusals, below, tell an outage from a rate limit or an expired key. |
| **The probe is silent** | Nothing here is evidence of anything. Restart `firedamp watch`. |

`docs/runbook.md` has the whole of each.
"""


def metric(name: str, *matchers: str) -> str:
    return f"""firedamp_{name}{{{", ".join(['instance=~"$instance"', *matchers])}}}"""


def latest(name: str, *matchers: str) -> str:
    """Outlasts the command, whose endpoint goes away."""
    return f"last_over_time({metric(name, *matchers)}[$__range])"


def rate(name: str, by: str, *matchers: str) -> str:
    return f"sum by ({by}) (rate({metric(name, *matchers)}[$__rate_interval]))"


def quantile(share: float, name: str, by: str = "band") -> str:
    """Length bands with no answers are left out."""
    return f"histogram_quantile({share}, {rate(f'{name}_bucket', f'{by}, le')}) >= 0"


def panel(kind: str, title: str, words: str, width: int, height: int, queries: dict[str, str], **defaults: Any) -> Json:
    """`queries` are by their legends."""
    instant = kind == "stat"
    return {
        "type": kind,
        "title": title,
        "description": words,
        "gridPos": {"w": width, "h": height},
        "datasource": SOURCE,
        "targets": [
            {
                "refId": chr(ord("A") + at),
                "expr": expr,
                "legendFormat": legend,
                "instant": instant,
                "range": not instant,
            }
            for at, (legend, expr) in enumerate(queries.items())
        ],
        "fieldConfig": {"defaults": defaults, "overrides": []},
    }


def stat(
    title: str,
    words: str,
    queries: dict[str, str],
    steps: dict[float | None, str],
    *,
    width: int = 4,
    shows: str = "value",
    names: dict[int, str] | None = None,
    empty: str = "NO DATA",
    empty_colour: str = "orange",
    unit: str = "locale",
) -> Json:
    """Missing data has a colour of its own, since Grafana would paint it as the lowest step, which is often green."""
    missing = {"type": "special", "options": {"match": "null+nan", "result": {"text": empty, "color": empty_colour}}}
    named = [{"type": "value", "options": {str(value): {"text": text}}} for value, text in (names or {}).items()]
    # The base step is that colour too, so that nothing but a real value can be green.
    ladder = [{"value": value, "color": colour} for value, colour in {None: empty_colour, **steps}.items()]
    defaults = {"mappings": [missing, *named], "thresholds": {"mode": "absolute", "steps": ladder}, "noValue": empty}
    options = {"reduceOptions": {"calcs": ["lastNotNull"]}, "orientation": "auto", "graphMode": "none"}
    return panel("stat", title, words, width, 4, queries, unit=unit, color={"mode": "thresholds"}, **defaults) | {
        "options": options | {"colorMode": "background", "textMode": shows}
    }


def graph(title: str, words: str, queries: dict[str, str], unit: str, *, width: int = 8, **custom: Any) -> Json:
    drawn = panel("timeseries", title, words, width, 8, queries, unit=unit, min=0, custom={"fillOpacity": 10} | custom)
    if "{{outcome}}" in queries:
        drawn["fieldConfig"]["overrides"] = [
            {
                "matcher": {"id": "byNames", "options": {"mode": "include", "names": [outcome]}},
                "properties": [{"id": "color", "value": {"mode": "fixed", "fixedColor": colour}}],
            }
            for outcome, colour in COLOURS.items()
        ]
    legend = {"displayMode": "list", "placement": "bottom", "showLegend": True, "calcs": []}
    return drawn | {"options": {"legend": legend, "tooltip": {"mode": "multi", "sort": "desc"}}}


def total(title: str, words: str, outcomes: str, steps: dict[float | None, str]) -> Json:
    query = f"""sum({latest("requests_total", f'outcome=~"{outcomes}"')})"""
    return stat(title, f"{words} In every role, since the command started.", {title: query}, steps)


def findings(severity: str, title: str, colour: str, width: int = 8) -> Json:
    counts = f"""sum by (kind) ({latest("findings_total", f'severity="{severity}"')})"""
    # Zero with no name when there is none, so that "none" and "no data" differ.
    query = f"{counts} > 0 or on () sum({counts})"
    words = "Since the command started. Findings that compare many requests are added when a run ends."
    return stat(title, words, {"{{kind}}": query}, {0: "green", 1: colour}, width=width, shows="value_and_name")


RED_IF_ANY: dict[float | None, str] = {0: "green", 1: "red"}
ORANGE_IF_ANY: dict[float | None, str] = {0: "green", 1: "orange"}
NEUTRAL: dict[float | None, str] = {0: "blue"}

UNCONFIRMED = stat(
    "Too fast, unconfirmed",
    "Answers under the latency floor. They become forbidden if a new calibration confirms it.",
    {"unconfirmed": f"sum({latest('too_fast_unconfirmed')})"},
    ORANGE_IF_ANY,
)
HEADLINE = [
    total("Forbidden", "Answers that should never have been produced.", "forbidden", RED_IF_ANY),
    total("Useful", "Finished answers that returned their own code.", "useful", NEUTRAL),
    total("Refused", "Explicit refusals and failures.", "refused", NEUTRAL),
    total("Unproven", "Answers with no proof that their prompt was read.", "unproven", NEUTRAL),
    total("Cancelled", "We hung up as planned.", "cancelled", NEUTRAL),
    total("Unsent or lost", "The tester's own failures.", "unsent|lost", ORANGE_IF_ANY),
    findings("fail", "Failing findings", "red", 6),
    findings("warn", "Warnings", "orange", 6),
    UNCONFIRMED,
    stat(
        "Answers",
        "With --load-only, every complete answer counts as useful.",
        {"load only": f"max({latest('load_only')})"},
        {0: "blue", 1: "orange"},
        names={0: "Verified", 1: "NOT VERIFIED"},
    ),
    stat(
        "What is tested",
        "A pass is evidence for this configuration only.",
        {"{{model}}: {{scenario}} {{plan}}, sharing {{sharing}}": latest("run_info")},
        NEUTRAL,
        shows="name",
    ),
]
OUTCOMES = graph(
    "Outcomes", "Requests that ended, in every role.", {"{{outcome}}": rate("requests_total", "outcome")}, "reqps"
)
REFUSALS = graph("Refusals", "By cause.", {"{{cause}}": rate("refusals_total", "cause")}, "reqps")
THROUGHPUT = graph(
    "Useful throughput",
    "Tokens a second, of the workload's useful answers that met their objectives. Verified ones are output too.",
    {
        "{{kind}} tokens": rate("useful_tokens_total", "kind"),
        "verified output tokens": rate("verified_tokens_total", ""),
    },
    "short",
)
FIRST_TOKEN = graph(
    "First token",
    "Of useful answers, from when they were due, by prompt length.",
    {"p50 {{band}}": quantile(0.5, "first_token_seconds"), "p99 {{band}}": quantile(0.99, "first_token_seconds")},
    "s",
)
GAPS = graph(
    "Gaps",
    "Between the chunks of useful answers. A stall shows in each answer's longest gap, and hardly in its mean.",
    {
        "p50 of all gaps": quantile(0.5, "gap_seconds", "instance"),
        "p99 of all gaps": quantile(0.99, "gap_seconds", "instance"),
        "p99 of the longest": quantile(0.99, "longest_gap_seconds", "instance"),
    },
    "s",
)
FIRST_ANSWER = graph(
    "First answer token",
    "The first token that is not reasoning, by prompt length.",
    {"p50 {{band}}": quantile(0.5, "first_answer_seconds"), "p99 {{band}}": quantile(0.99, "first_answer_seconds")},
    "s",
)
TOKENS = graph(
    "Tokens",
    "A second, of useful answers: prompt tokens computed and cached, by the target's count, and output.",
    {"{{kind}}": rate("answered_tokens_total", "kind")},
    "short",
)


def by_group(title: str, measure: str, breakdown: str) -> Json:
    buckets = rate("group_seconds_bucket", "group, le", f'measure="{measure}"', f'breakdown="{breakdown}"')
    return graph(title, "Of useful answers.", {"p90 {{group}}": f"histogram_quantile(0.9, {buckets}) >= 0"}, "s")


FLOOR = graph(
    "Margin to the floor",
    "First-token time over the floor, for the quickest hundredth of answers. Under 1, prefill can't have run.",
    {"{{band}}": quantile(0.01, "floor_margin_ratio")},
    "none",
    thresholdsStyle={"mode": "dashed"},
    showPoints="always",
)
FLOOR["fieldConfig"]["defaults"]["thresholds"] = {
    "mode": "absolute",
    "steps": [{"value": None, "color": "transparent"}, {"value": 1, "color": "red"}],
}
OWN_CODES = graph(
    "Own codes",
    "The workload's finished answers. Models miss a few; a rise in misses may be corrupt KV.",
    {"{{own_code}}": rate("answers_total", "own_code")},
    "reqps",
)
KNOWN_ANSWERS = graph(
    "Known answers",
    "The workload's checked answers, by what first went wrong. Models slip, but none writes garbage or a broken word.",
    {
        "right": rate("known_answers_total", "", 'damage="none"'),
        "{{damage}}": rate("known_answers_total", "damage", 'damage!="none"'),
    },
    "reqps",
    width=24,
    showPoints="always",
)
KV_USE = graph("KV use", "By the target's own metrics.", {"{{node}}": metric("target_kv_use_ratio")}, "percentunit")
LATENESS = graph(
    "The tester's lateness",
    "How late requests were sent. If this grows, the tester is the limit.",
    {"p99": quantile(0.99, "lateness_seconds", "instance")},
    "s",
)
IN_FLIGHT = graph("In flight", "Requests that are open.", {"{{instance}}": metric("in_flight")}, "short")


def age(name: str) -> str:
    """For each target, by its liveliest probe."""
    return f"time() - max by (url, model) ({latest(name)} * on (job, instance) group_right {latest('watch_info')})"


ON_CALL = [
    stat(
        "Last forbidden answer",
        "The latest that any probe has counted since it started. The steps are below.",
        {"last": f"1000 * max(max_over_time({metric('last_forbidden_timestamp_seconds')}[$__range]))"},
        RED_IF_ANY,
        width=8,
        names={0: "None"},
        unit="dateTimeFromNow",
    ),
    stat(
        "Probe's last heartbeat",
        "If this is old, nothing else here is evidence.",
        {"{{url}} {{model}}": age("heartbeat_timestamp_seconds")},
        {-60: "green", 180: "red"},
        width=8,
        shows="auto",
        empty="NO PROBE",
        empty_colour="red",
        unit="s",
    ),
    stat(
        "Last useful answer",
        "How long ago the probe had one.",
        {"{{url}} {{model}}": f"clamp_max({age('last_useful_timestamp_seconds')}, 86400)"},
        {-60: "green", 300: "orange", 600: "red"},
        width=8,
        shows="auto",
        names={86400: "None for a day, or ever"},
        unit="s",
    ),
    stat(
        "Firing alerts",
        "Empty too if Prometheus has not loaded alerts.yaml.",
        {"{{alertname}}": 'count by (alertname) (ALERTS{alertname=~"Firedamp.+", alertstate="firing"})'},
        {0: "red"},
        width=8,
        shows="name",
        empty="None",
        empty_colour="blue",
    ),
    UNCONFIRMED,
    stat(
        "Recall",
        "Whether answers still return their own code.",
        {"lost": f"max({metric('watch_recall_lost')})"},
        RED_IF_ANY,
        names={0: "No loss seen", 1: "LOST"},
    ),
    stat(
        "Pool",
        "By what the nodes state, and by the last long probe.",
        {"small": f"max({metric('watch_pool_below_context')})"},
        ORANGE_IF_ANY,
        names={0: "No gap seen", 1: "BELOW CONTEXT"},
    ),
    stat(
        "Long probes proved",
        "Since the probe started. Short probes can't show a pool that is smaller than the context.",
        {"proved": f"""min({metric("watch_long_probes_total", 'result="proved"')})"""},
        {0: "orange", 1: "green"},
        names={0: "None: long prompts are not covered"},
    ),
    {
        "type": "text",
        "title": "What to do now",
        "gridPos": {"w": 24, "h": 9},
        "options": {"mode": "markdown", "content": WHAT_TO_DO},
    },
    findings("fail", "Failing findings", "red"),
    findings("warn", "Warnings", "orange"),
    stat(
        "Versions",
        "Of each node, at its last reading.",
        {"{{node}} {{version}}": metric("watch_node_info")},
        NEUTRAL,
        width=8,
        shows="name",
    ),
    OUTCOMES,
    REFUSALS,
    FLOOR,
    KNOWN_ANSWERS,
    graph(
        "Pools and contexts",
        "In tokens, as each node states them. A pool should be twice the context.",
        {"pool {{node}}": metric("watch_pool_tokens"), "context {{node}}": metric("watch_context_tokens")},
        "short",
    ),
    graph("Nodes up", "Whether each answered its reading.", {"{{node}}": metric("watch_node_up")}, "none"),
    graph(
        "Token budget",
        "For an hour. With none left, the probe waits.",
        {"budget": metric("watch_budget_tokens"), "left": metric("watch_budget_left_tokens")},
        "short",
    ),
]
SOAK = [
    *HEADLINE,
    THROUGHPUT,
    OUTCOMES,
    REFUSALS,
    KNOWN_ANSWERS,
    FIRST_TOKEN,
    graph(
        "Between tokens",
        "Of useful streamed answers, by prompt length.",
        {"p99 {{band}}": quantile(0.99, "between_tokens_seconds")},
        "s",
    ),
    graph("Whole answers", "Useful ones, by prompt length.", {"p99 {{band}}": quantile(0.99, "answer_seconds")}, "s"),
    FIRST_ANSWER,
    GAPS,
    graph(
        "Tokens a second for a user",
        "One over the time between tokens, by prompt length.",
        {"median {{band}}": f"({quantile(0.5, 'between_tokens_seconds')}) ^ -1"},
        "short",
    ),
    TOKENS,
    by_group("First token, warm or cold", "first_token", "cache"),
    by_group("First token by tenant", "first_token", "tenant"),
    FLOOR,
    OWN_CODES,
    KV_USE,
    graph(
        "Useful answers by tenant",
        "One that falls alone is being starved.",
        {"{{tenant}}": rate("tenant_requests_total", "tenant", 'outcome="useful"')},
        "reqps",
    ),
    IN_FLIGHT,
    LATENESS,
]
GAME_DAY = [
    *HEADLINE,
    graph(
        "Faults",
        "Under way, or being recovered from.",
        {"{{kind}}": f"sum by (kind) ({metric('active_faults')})"},
        "none",
        width=24,
        lineInterpolation="stepAfter",
        stacking={"mode": "normal", "group": "A"},
    ),
    OUTCOMES,
    THROUGHPUT,
    REFUSALS,
    KNOWN_ANSWERS,
    FIRST_TOKEN,
    GAPS,
    TOKENS,
    by_group("First token by phase", "first_token", "phase"),
    FLOOR,
    OWN_CODES,
    KV_USE,
    IN_FLIGHT,
    LATENESS,
]


def laid_out(panels: list[Json]) -> list[Json]:
    """In rows, from the left, on Grafana's grid of 24."""
    placed: list[Json] = []
    x = y = 0
    for number, each in enumerate(panels, 1):
        placed.append(each | {"id": number, "gridPos": each["gridPos"] | {"x": x, "y": y}})
        x += each["gridPos"]["w"]
        if x == 24:
            x, y = 0, y + each["gridPos"]["h"]
    return placed


def dashboard(name: str, words: str, panels: list[Json], span: str, refresh: str) -> Json:
    instances = "label_values(firedamp_heartbeat_timestamp_seconds, instance)"
    every = {"includeAll": True, "multi": True, "allValue": ".+", "current": {"text": "All", "value": "$__all"}}
    link = {"title": "Firedamp", "type": "dashboards", "tags": ["firedamp"], "icon": "dashboard", "tooltip": ""}
    return {
        "uid": f"firedamp-{name.replace(' ', '-')}",
        "title": f"Firedamp: {name}",
        "description": words,
        "tags": ["firedamp"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "time": {"from": f"now-{span}", "to": "now"},
        "refresh": refresh,
        "links": [link | {"asDropdown": False, "targetBlank": False, "includeVars": True, "keepTime": True}],
        "templating": {
            "list": [
                {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"},
                {"type": "query", "name": "instance", "datasource": SOURCE, "query": instances, "refresh": 2} | every,
            ]
        },
        "annotations": {
            "list": [
                {
                    "name": title,
                    "enable": True,
                    "iconColor": colour,
                    "datasource": {"type": "grafana", "uid": "-- Grafana --"},
                    "target": {"type": "tags", "tags": ["firedamp", *tags], "matchAny": False, "limit": 500},
                }
                for title, colour, tags in [
                    ("Faults", "purple", ["fault"]),
                    ("Failing findings", "red", ["finding", "fail"]),
                    ("Warnings", "orange", ["finding", "warn"]),
                ]
            ]
        },
        "panels": laid_out(panels),
    }


DASHBOARDS = {
    "on-call.json": dashboard(
        "on-call", "Is anything forbidden, is the probe alive, and what to do.", ON_CALL, "6h", "30s"
    ),
    "soak.json": dashboard("soak", "Useful throughput, latency and drift over a long run.", SOAK, "3h", "30s"),
    "game-day.json": dashboard("game day", "What each fault does, as it happens.", GAME_DAY, "30m", "5s"),
}

if __name__ == "__main__":
    for file_name, content in DASHBOARDS.items():
        Path(__file__).with_name(file_name).write_text(json.dumps(content, indent=2) + "\n")
