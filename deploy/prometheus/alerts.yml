# Alert rules for outboxd. Put the address of your copy of the docs before each runbook_url.
groups:
  - name: outboxd
    rules:
      - alert: OutboxdDown
        # A pipeline that was seen in the last day has no leader, or no relay is seen at all.
        expr: |
          (
            group by (job, pipeline) (max_over_time(outboxd_role{pipeline!=""}[1d]))
            unless on (job, pipeline) outboxd_role{role="leader"} == 1
          )
          or on () absent(outboxd_role)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No relay is leading {{ or $labels.pipeline "any pipeline" }}
          runbook_url: docs/runbook.md#the-relay-is-down

      - alert: OutboxdStuck
        # An average, since a relay that fails over and over looks ready for a while after each new start.
        expr: avg_over_time(outboxd_ready[5m]) < 0.6
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The relay on {{ $labels.instance }} is stuck
          runbook_url: docs/runbook.md#the-relay-is-stuck

      - alert: OutboxdAlarm
        expr: max by (job, pipeline, cause) (outboxd_alarms) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Pipeline {{ $labels.pipeline }} has the alarm {{ $labels.cause }}
          runbook_url: docs/runbook.md#alarms

      - alert: OutboxdEventsLate
        expr: max by (job, pipeline) (outboxd_oldest_unsent_age_seconds) > 60
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: An event of {{ $labels.pipeline }} has waited {{ $value | humanizeDuration }}
          runbook_url: docs/runbook.md#events-are-late

      - alert: OutboxdWalHeld
        expr: max by (job, pipeline) (outboxd_wal_held_bytes) > 10 * 2^30
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The slot of {{ $labels.pipeline }} holds {{ $value | humanize1024 }}B of WAL
          runbook_url: docs/runbook.md#the-slot-holds-too-much-wal

      - alert: OutboxdSlotNearInvalidation
        # Over half of max_slot_wal_keep_size is used.
        expr: min by (job, pipeline) (outboxd_wal_margin_bytes < outboxd_wal_held_bytes)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Postgres invalidates the slot of {{ $labels.pipeline }} after {{ $value | humanize1024 }}B more WAL
          runbook_url: docs/runbook.md#the-slot-holds-too-much-wal

      - alert: OutboxdEventsParked
        expr: max by (job, pipeline) (outboxd_parked_events) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Events of {{ $labels.pipeline }} are parked: {{ $value }}"
          runbook_url: docs/runbook.md#events-are-parked

      - alert: OutboxdReplayWindowGone
        expr: max by (job, pipeline) (outboxd_replay_window_open) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Pipeline {{ $labels.pipeline }} has no replay window
          runbook_url: docs/runbook.md#the-replay-window-is-gone
