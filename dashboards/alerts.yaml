# Prometheus alert rules. docs/monitoring.md has the set-up.
#
# An event fires for an hour from when Prometheus first sees its timestamp: the newest of the last hour is not the
# newest of the week before. Unlike a counter's increase, that holds for an event before the first scrape, across a
# restart or a gap in scraping, and after the endpoint has gone. It compares no two clocks.
#
# The last two rules are for `watch` alone, and go by what is watched, so a probe may come back at another address.
#
# Runbook links start with the external label firedamp_docs: where your copy of docs/ is served.
groups:
  - name: firedamp
    interval: 5s
    rules:
      - alert: FiredampForbiddenAnswer
        expr: |
          max_over_time(firedamp_last_forbidden_timestamp_seconds[1h]) > 0
          unless max_over_time(firedamp_last_forbidden_timestamp_seconds[1h])
            == max_over_time(firedamp_last_forbidden_timestamp_seconds[1w] offset 1h)
        labels: {severity: critical}
        annotations:
          summary: The target gave an answer that it should never have produced. Customers' text may be leaking.
          runbook_url: '{{ or $externalLabels.firedamp_docs "docs" }}/runbook.md#forbidden-answer'

      - alert: FiredampRecallLost
        expr: |
          max_over_time(firedamp_watch_recall_lost[5m]) > 0
          or max without (kind) (
            max_over_time(firedamp_last_finding_timestamp_seconds{kind="recall_lost"}[1h]) > 0
            unless max_over_time(firedamp_last_finding_timestamp_seconds{kind="recall_lost"}[1h])
              == max_over_time(firedamp_last_finding_timestamp_seconds{kind="recall_lost"}[1w] offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: Answers no longer show that their own prompt was read. The KV cache may be corrupt or stale.
          runbook_url: '{{ or $externalLabels.firedamp_docs "docs" }}/runbook.md#recall-lost'

      - alert: FiredampCorruptOutput
        expr: |
          max_over_time(firedamp_last_corrupt_timestamp_seconds[1h]) > 0
          unless max_over_time(firedamp_last_corrupt_timestamp_seconds[1h])
            == max_over_time(firedamp_last_corrupt_timestamp_seconds[1w] offset 1h)
        labels: {severity: critical}
        annotations:
          summary: Answers that are known in advance came back wrong, and the model is not the cause.
          runbook_url: '{{ or $externalLabels.firedamp_docs "docs" }}/runbook.md#corrupt-output'

      - alert: FiredampPoolBelowContext
        expr: |
          max_over_time(firedamp_watch_pool_below_context[5m]) > 0
          or max without (kind) (
            max_over_time(firedamp_last_finding_timestamp_seconds{kind="pool_below_context"}[1h]) > 0
            unless max_over_time(firedamp_last_finding_timestamp_seconds{kind="pool_below_context"}[1h])
              == max_over_time(firedamp_last_finding_timestamp_seconds{kind="pool_below_context"}[1w] offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: The target advertises a longer context than it can hold.
          runbook_url: '{{ or $externalLabels.firedamp_docs "docs" }}/runbook.md#pool-below-context'

      - alert: FiredampConfigurationChanged
        expr: |
          max_over_time(firedamp_watch_last_change_timestamp_seconds[1h]) > 0
          unless max_over_time(firedamp_watch_last_change_timestamp_seconds[1h])
            == max_over_time(firedamp_watch_last_change_timestamp_seconds[1w] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: A node's pool, context or version has changed, so earlier passes no longer cover it.
          runbook_url: '{{ or $externalLabels.firedamp_docs "docs" }}/runbook.md#configuration-changed'

      - alert: FiredampNoUsefulAnswer
        expr: |
          max by (job, url, model) (last_over_time(firedamp_watch_info[5m]))
          unless max by (job, url, model) (
            last_over_time(firedamp_watch_info[5m])
            and on (job, instance) increase(firedamp_requests_total{role="workload", outcome="useful"}[5m]) > 0
          )
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The probe has had no useful answer for ten minutes or more.
          runbook_url: '{{ or $externalLabels.firedamp_docs "docs" }}/runbook.md#no-useful-answer'

      # A probe is remembered for a day. One in the job firedamp-watch is missed for good, even if it never started.
      - alert: FiredampProbeSilent
        expr: |
          (
            max by (job, url, model) (last_over_time(firedamp_watch_info[1d]))
            unless max by (job, url, model) (
              last_over_time(firedamp_watch_info[3m])
              and on (job, instance) changes(firedamp_heartbeat_timestamp_seconds[3m]) > 0
            )
          )
          or on (job) max_over_time(up{job="firedamp-watch"}[3m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The probe is gone or stuck, so no other alert can fire for its target.
          runbook_url: '{{ or $externalLabels.firedamp_docs "docs" }}/runbook.md#probe-silent'
