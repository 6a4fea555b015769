# docs/runbook.md says what to do about each.
groups:
  - name: goalstream
    rules:
      - alert: GoalstreamApiDown
        expr: absent(goalstream_store_up)
        for: 2m
        labels: {severity: page}
        annotations: {summary: No API process can be scraped.}
      - alert: GoalstreamStoreDown
        expr: min(goalstream_store_up) == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "The store does not answer, so lists come back in the engine's order."}
      - alert: GoalstreamKafkaDown
        expr: min(goalstream_kafka_up) == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "Kafka does not answer, so posted events are refused."}
      - alert: GoalstreamStalled
        expr: max(goalstream_stall_seconds) > 120
        for: 2m
        labels: {severity: page}
        annotations: {summary: A task has stopped making progress.}
      - alert: GoalstreamLagging
        expr: sum(max by (task) (goalstream_lag_records)) > 100000
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: The workers are falling behind.}
      - alert: GoalstreamClockBehind
        expr: max(goalstream_clock_delay_seconds) > 600
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The event clock is behind, so sessions close late."}
      - alert: GoalstreamDataQuality
        expr: max(goalstream_paused_apps) > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "An app's clicks have vanished, run late or turned orphan."}
      - alert: GoalstreamClicksTooLate
        # An orphan's list can still come, and the count then falls, which `increase` would take for a restart.
        expr: max(delta(goalstream_orphans_by_cause_total{cause="too_late"}[1h])) > 0
        labels: {severity: ticket}
        annotations: {summary: Clicks have come after their sessions were no longer kept.}
      - alert: GoalstreamOrphans
        expr: max(delta(goalstream_orphan_clicks_total[15m])) > 0.2 * max(delta(goalstream_clicks_total[15m])) + 10
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: Over a fifth of clicks join no result list.}
      - alert: GoalstreamRejecting
        expr: max(rate(goalstream_rejected_total[10m])) > 0.05 * max(rate(goalstream_records_total[10m]))
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: Over 5% of records are rejected.}
      - alert: GoalstreamDegraded
        expr: >-
          sum(rate(goalstream_degraded_total[5m]))
          > 0.05 * sum(rate(goalstream_request_seconds_count{route=~"/v1/(rerank|group)"}[5m]))
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "Over 5% of lists come back in the engine's order for want of time."}
      - alert: GoalstreamFaults
        expr: max(increase(goalstream_faults_total[15m]) + increase(goalstream_lost_records_total[15m])) > 0
        labels: {severity: ticket}
        annotations: {summary: "Records have been set aside by a fault, or lost."}
      - alert: GoalstreamWebhookFailing
        expr: sum(increase(goalstream_webhook_total{outcome="failed"}[30m])) > 0 or sum(increase(goalstream_webhook_total{outcome="retried"}[30m])) > 10
        labels: {severity: ticket}
        annotations: {summary: Drift alerts are not reaching the webhook.}
