# Prometheus rules for `tracekit watch --metrics-port`. They expect its scrape job to be named `tracekit-watch`.
groups:
  - name: tracekit-incidents
    rules:
      # No `for`: the watcher has already confirmed it. The look back rides out a restart.
      - alert: TracekitIncident
        expr: max_over_time(tracekit_watch_open_incidents[1m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "LLM requests are being hurt by {{ $labels.cause }}"
          description: >-
            tracekit_watch_replica_incident has the replicas. The watcher's `opened` line has the next move, and a
            command for the full diagnosis.

      - alert: TracekitReplicaSilent
        expr: tracekit_watch_replicas{state="silent"} > 0
        for: 1m
        labels:
          severity: info
        annotations:
          summary: "{{ $value }} of the replicas have written no span for two minutes, while others have"
          description: They may be idle, scaled away, hung or cut off. Each is forgotten after 15 minutes.

  - name: tracekit-watcher
    rules:
      - alert: TracekitWatcherDown
        expr: up{job="tracekit-watch"} == 0 or absent(up{job="tracekit-watch"})
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: tracekit watch cannot be scraped, so no incident will be reported

      - alert: TracekitWatcherStuck
        expr: time() - tracekit_watch_heartbeat_timestamp_seconds > 300
        labels:
          severity: warning
        annotations:
          summary: tracekit watch has finished no work for five minutes

      # By a count, since the replicas' clocks need not agree with this one.
      - alert: TracekitNoSpans
        expr: rate(tracekit_watch_spans_total[5m]) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No span has reached tracekit watch for ten minutes
          description: The service is idle or down, or its spans are not arriving. Open incidents stay open meanwhile.

      - alert: TracekitWatcherBehind
        expr: time() - tracekit_watch_judged_timestamp_seconds > 180 and rate(tracekit_watch_spans_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "tracekit watch is {{ $value | humanizeDuration }} behind, so its alerts are as late"
          description: Spans arrive late, or it cannot keep up. Share the fleet among several watchers.

      - alert: TracekitDiagnosisFailing
        expr: increase(tracekit_watch_failed_diagnoses_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: tracekit watch could not diagnose some replicas. Its standard error says why

      - alert: TracekitWebhookFailing
        expr: >-
          min_over_time(tracekit_watch_webhook_waiting_events[5m]) > 0
          or increase(tracekit_watch_webhook_dropped_events_total[15m]) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The webhook is not taking the events of tracekit watch
