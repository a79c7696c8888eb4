# promtool test rules alerts.test.yaml
# A sample is a minute. Each check lists every alert that fires at that time.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a forbidden answer fires at once, for an hour, and the next one fires again
    interval: 1m
    input_series:
      - {series: 'firedamp_last_forbidden_timestamp_seconds', values: 0x4 300x79 5100x5}
    promql_expr_test:
      - {eval_time: 4m, expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 5m, expr: *firing, exp_samples: &forbidden [{labels: '{alertname="FiredampForbiddenAnswer"}', value: 1}]}
      - {eval_time: 64m, expr: *firing, exp_samples: *forbidden}
      - {eval_time: 66m, expr: *firing, exp_samples: []}
      - {eval_time: 85m, expr: *firing, exp_samples: *forbidden}

  - name: a forbidden answer before the first scrape
    interval: 1m
    input_series:
      - {series: 'firedamp_last_forbidden_timestamp_seconds', values: _x5 200x70}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing, exp_samples: *forbidden}
      - {eval_time: 66m, expr: *firing, exp_samples: []}

  - name: a restart hides no forbidden answer
    interval: 1m
    input_series:
      - {series: 'firedamp_last_forbidden_timestamp_seconds', values: 0x4 300 stale 0x70}
    promql_expr_test:
      - {eval_time: 30m, expr: *firing, exp_samples: *forbidden}
      - {eval_time: 66m, expr: *firing, exp_samples: []}

  - name: a forbidden answer just after a restart, where the counter reads 1 both times
    interval: 1m
    input_series:
      - {series: 'firedamp_last_forbidden_timestamp_seconds', values: 30x69 4190x5}
      - {series: 'firedamp_requests_total{outcome="forbidden"}', values: 1x75}
    promql_expr_test:
      - {eval_time: 69m, expr: *firing, exp_samples: []}
      - {eval_time: 70m, expr: *firing, exp_samples: *forbidden}

  - name: a forbidden answer early in a long gap in scraping
    interval: 1m
    input_series:
      - {series: 'firedamp_last_forbidden_timestamp_seconds', values: 0x4 _x90 400x5}
    promql_expr_test:
      - {eval_time: 95m, expr: *firing, exp_samples: *forbidden}

  - name: a gap in scraping does not bring an old forbidden answer back
    interval: 1m
    input_series:
      - {series: 'firedamp_last_forbidden_timestamp_seconds', values: 30x69 _x70 30x10}
    promql_expr_test:
      - {eval_time: 140m, expr: *firing, exp_samples: []}
      - {eval_time: 150m, expr: *firing, exp_samples: []}

  - name: a run whose endpoint goes away keeps its forbidden answer, and is no silent probe
    interval: 1m
    input_series:
      - {series: 'firedamp_last_forbidden_timestamp_seconds', values: 0x3 230 stale}
      - {series: 'firedamp_heartbeat_timestamp_seconds{job="j", instance="a"}', values: 0+60x4 stale}
      - {series: 'firedamp_requests_total{job="j", instance="a", role="workload", outcome="useful"}', values: 0x4 stale}
      - {series: 'up{job="j", instance="a"}', values: 1x4 0x70}
    promql_expr_test:
      - {eval_time: 30m, expr: *firing, exp_samples: *forbidden}
      - {eval_time: 70m, expr: *firing, exp_samples: []}

  - name: too_fast that awaits recalibration, and other findings, are quiet
    interval: 1m
    input_series:
      - {series: 'firedamp_last_forbidden_timestamp_seconds', values: 0x10}
      - {series: 'firedamp_too_fast_unconfirmed', values: 0 1x9}
      - {series: 'firedamp_last_finding_timestamp_seconds{kind="false_success"}', values: 0 60x9}
      - {series: 'firedamp_last_finding_timestamp_seconds{kind="recall_lost"}', values: 0x10}
      - {series: 'firedamp_last_finding_timestamp_seconds{kind="pool_below_context"}', values: 0x10}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing, exp_samples: []}

  - name: recall is lost under watch, and comes back
    interval: 1m
    input_series:
      - {series: 'firedamp_watch_recall_lost', values: 0x4 1x4 0x10}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - {eval_time: 5m, expr: *firing, exp_samples: &recall [{labels: '{alertname="FiredampRecallLost"}', value: 1}]}
      - {eval_time: 16m, expr: *firing, exp_samples: []}

  - name: a run finds recall lost, and ends
    interval: 1m
    input_series:
      - {series: 'firedamp_last_finding_timestamp_seconds{kind="recall_lost"}', values: 0x4 300 stale}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - {eval_time: 30m, expr: *firing, exp_samples: *recall}
      - {eval_time: 66m, expr: *firing, exp_samples: []}

  - name: corrupt output fires for an hour, even after its run has ended
    interval: 1m
    input_series:
      - {series: 'firedamp_last_corrupt_timestamp_seconds', values: 0x4 300 stale}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - {eval_time: 5m, expr: *firing, exp_samples: &corrupt [{labels: '{alertname="FiredampCorruptOutput"}', value: 1}]}
      - {eval_time: 64m, expr: *firing, exp_samples: *corrupt}
      - {eval_time: 66m, expr: *firing, exp_samples: []}

  - name: a model's slips, and a mere warning of corrupt output, are quiet
    interval: 1m
    input_series:
      - {series: 'firedamp_last_corrupt_timestamp_seconds', values: 0x10}
      - {series: 'firedamp_known_answers_total{damage="wrong_line"}', values: 0+1x10}
      - {series: 'firedamp_last_finding_timestamp_seconds{kind="corrupt_output"}', values: 0 60x9}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing, exp_samples: []}

  - name: a pool is below the context under watch, and is grown
    interval: 1m
    input_series:
      - {series: 'firedamp_watch_pool_below_context', values: 1x9 0x10}
    promql_expr_test:
      - {eval_time: 0m, expr: *firing, exp_samples: &pool [{labels: '{alertname="FiredampPoolBelowContext"}', value: 1}]}
      - {eval_time: 16m, expr: *firing, exp_samples: []}

  - name: check finds a pool below the context, and ends
    interval: 1m
    input_series:
      - {series: 'firedamp_last_finding_timestamp_seconds{kind="pool_below_context"}', values: 0x4 300 stale}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - {eval_time: 30m, expr: *firing, exp_samples: *pool}
      - {eval_time: 66m, expr: *firing, exp_samples: []}

  - name: a change fires for an hour, and a restart is none
    interval: 1m
    input_series:
      - {series: 'firedamp_watch_last_change_timestamp_seconds', values: 0x4 300x64 0x10}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - {eval_time: 5m, expr: *firing, exp_samples: &changed [{labels: '{alertname="FiredampConfigurationChanged"}', value: 1}]}
      - {eval_time: 66m, expr: *firing, exp_samples: []}
      - {eval_time: 75m, expr: *firing, exp_samples: []}

  - name: a healthy probe is quiet from its first scrape, through a restart and a short outage
    interval: 1m
    input_series:
      - {series: 'firedamp_watch_info{job="j", instance="a", url="u"}', values: 1x9 stale 1x39}
      - {series: 'firedamp_heartbeat_timestamp_seconds{job="j", instance="a"}', values: 0+60x9 stale 660+60x39}
      - {series: 'firedamp_requests_total{job="j", instance="a", role="workload", outcome="useful"}', values: 0+1x9 stale 0+1x9 9x7 10+1x21}
    promql_expr_test:
      - {eval_time: 0m, expr: *firing, exp_samples: []}
      - {eval_time: 3m, expr: *firing, exp_samples: []}
      - {eval_time: 14m, expr: *firing, exp_samples: []}
      - {eval_time: 29m, expr: *firing, exp_samples: []}
      - {eval_time: 50m, expr: *firing, exp_samples: []}

  - name: a long outage of the target is no silent probe
    interval: 1m
    input_series:
      - {series: 'firedamp_watch_info{job="j", instance="a", url="u"}', values: 1x40}
      - {series: 'firedamp_heartbeat_timestamp_seconds{job="j", instance="a"}', values: 0+60x40}
      - {series: 'firedamp_requests_total{job="j", instance="a", role="workload", outcome="useful"}', values: 0+1x9 9x20 10+1x9}
    promql_expr_test:
      - {eval_time: 20m, expr: *firing, exp_samples: []}
      - {eval_time: 26m, expr: *firing, exp_samples: &useless [{labels: '{alertname="FiredampNoUsefulAnswer"}', value: 1}]}
      - {eval_time: 32m, expr: *firing, exp_samples: []}

  - name: a probe that never had a useful answer
    interval: 1m
    input_series:
      - {series: 'firedamp_watch_info{job="j", instance="a", url="u"}', values: 1x15}
      - {series: 'firedamp_heartbeat_timestamp_seconds{job="j", instance="a"}', values: 0+60x15}
      - {series: 'firedamp_requests_total{job="j", instance="a", role="workload", outcome="useful"}', values: 0x15}
    promql_expr_test:
      - {eval_time: 9m, expr: *firing, exp_samples: []}
      - {eval_time: 11m, expr: *firing, exp_samples: *useless}

  - name: a probe that is gone is silent, though another of its job lives
    interval: 1m
    input_series:
      - {series: 'firedamp_watch_info{job="j", instance="a", url="u"}', values: 1x9 stale}
      - {series: 'firedamp_heartbeat_timestamp_seconds{job="j", instance="a"}', values: 0+60x9 stale}
      - {series: 'firedamp_requests_total{job="j", instance="a", role="workload", outcome="useful"}', values: 0+1x9 stale}
      - {series: 'firedamp_watch_info{job="j", instance="b", url="v"}', values: 1x60}
      - {series: 'firedamp_heartbeat_timestamp_seconds{job="j", instance="b"}', values: 0+60x60}
      - {series: 'firedamp_requests_total{job="j", instance="b", role="workload", outcome="useful"}', values: 0+1x60}
    promql_expr_test:
      - {eval_time: 13m, expr: *firing, exp_samples: []}
      - {eval_time: 16m, expr: *firing, exp_samples: &silent [{labels: '{alertname="FiredampProbeSilent"}', value: 1}]}
      - {eval_time: 60m, expr: *firing, exp_samples: *silent}

  - name: a probe that is stuck is silent
    interval: 1m
    input_series:
      - {series: 'firedamp_watch_info{job="j", instance="a", url="u"}', values: 1x20}
      - {series: 'firedamp_heartbeat_timestamp_seconds{job="j", instance="a"}', values: 0+60x9 540x10}
      - {series: 'firedamp_requests_total{job="j", instance="a", role="workload", outcome="useful"}', values: 0+1x9 9x10}
    promql_expr_test:
      - {eval_time: 13m, expr: *firing, exp_samples: []}
      - {eval_time: 16m, expr: *firing, exp_samples: *silent}

  - name: a probe that moves to another address is quiet
    interval: 1m
    input_series:
      - {series: 'firedamp_watch_info{job="j", instance="a", url="u"}', values: 1x9 stale}
      - {series: 'firedamp_heartbeat_timestamp_seconds{job="j", instance="a"}', values: 0+60x9 stale}
      - {series: 'firedamp_requests_total{job="j", instance="a", role="workload", outcome="useful"}', values: 0+1x9 stale}
      - {series: 'firedamp_watch_info{job="j", instance="b", url="u"}', values: _x11 1x30}
      - {series: 'firedamp_heartbeat_timestamp_seconds{job="j", instance="b"}', values: _x11 660+60x30}
      - {series: 'firedamp_requests_total{job="j", instance="b", role="workload", outcome="useful"}', values: _x11 0+1x30}
    promql_expr_test:
      - {eval_time: 16m, expr: *firing, exp_samples: []}
      - {eval_time: 40m, expr: *firing, exp_samples: []}

  - name: a probe that never started is silent, if its job is firedamp-watch
    interval: 1m
    input_series:
      - {series: 'up{job="firedamp-watch", instance="a"}', values: 0x10}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing, exp_samples: []}
      - {eval_time: 4m, expr: *firing, exp_samples: *silent}

  - name: the runbook's link starts with the external label
    interval: 1m
    external_labels: {firedamp_docs: 'https://example.com/docs'}
    input_series:
      - {series: firedamp_watch_pool_below_context, values: 1x1}
    alert_rule_test:
      - eval_time: 1m
        alertname: FiredampPoolBelowContext
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The target advertises a longer context than it can hold.
              runbook_url: https://example.com/docs/runbook.md#pool-below-context

  - name: without that label it is the path in the repository
    interval: 1m
    input_series:
      - {series: firedamp_watch_pool_below_context, values: 1x1}
    alert_rule_test:
      - eval_time: 1m
        alertname: FiredampPoolBelowContext
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The target advertises a longer context than it can hold.
              runbook_url: docs/runbook.md#pool-below-context
