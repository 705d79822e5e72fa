# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a leader that hands over to its standby, with passing troubles, raises nothing
    interval: 1m
    input_series:
      - { series: 'outboxd_role{pipeline="p", instance="a", role="leader"}', values: 1x10 stale }
      - { series: 'outboxd_role{pipeline="p", instance="b", role="leader"}', values: 0x11 1x20 }
      - { series: 'outboxd_ready{pipeline="p", instance="b"}', values: 1x10 0 1x20 }
      - { series: 'outboxd_oldest_unsent_age_seconds{pipeline="p", instance="b"}', values: 0x10 90 0x20 }
      - { series: 'outboxd_parked_events{pipeline="p", instance="b"}', values: 0x10 3 3 0x19 }
      - { series: 'outboxd_wal_held_bytes{pipeline="p", instance="b"}', values: 1048576x30 }
      - { series: 'outboxd_wal_margin_bytes{pipeline="p", instance="b"}', values: 1073741824x30 }
      - { series: 'outboxd_replay_window_open{pipeline="p", instance="b"}', values: 1x10 0 1x20 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: [] }

  - name: the only relay of one pipeline vanishes
    interval: 1m
    input_series:
      - { series: 'outboxd_role{pipeline="p", role="leader"}', values: 1x5 stale }
      - { series: 'outboxd_role{pipeline="q", role="leader"}', values: 1x30 }
    alert_rule_test:
      - alertname: OutboxdDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { pipeline: p, severity: critical }
            exp_annotations:
              summary: No relay is leading p
              runbook_url: docs/runbook.md#the-relay-is-down

  - name: nothing is scraped
    interval: 1m
    alert_rule_test:
      - alertname: OutboxdDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No relay is leading any pipeline
              runbook_url: docs/runbook.md#the-relay-is-down

  - name: everything is wrong
    interval: 1m
    input_series:
      - { series: 'outboxd_ready{pipeline="p", instance="a"}', values: 0 0 1 0 0 1 0 0 1 0 0 1 0 0 1 0 }
      - { series: 'outboxd_oldest_unsent_age_seconds{pipeline="p", instance="a"}', values: 0+60x15 }
      - { series: 'outboxd_wal_held_bytes{pipeline="p", instance="a"}', values: 21474836480x15 }
      - { series: 'outboxd_wal_margin_bytes{pipeline="p", instance="a"}', values: 1073741824x15 }
      - { series: 'outboxd_parked_events{pipeline="p", instance="a"}', values: 3x15 }
      - { series: 'outboxd_parked_events{pipeline="p", instance="b"}', values: 0x15 }
      - { series: 'outboxd_replay_window_open{pipeline="p", instance="a"}', values: 0x15 }
    alert_rule_test:
      - alertname: OutboxdStuck
        eval_time: 15m
        exp_alerts:
          - exp_labels: { pipeline: p, instance: a, severity: critical }
            exp_annotations:
              summary: The relay on a is stuck
              runbook_url: docs/runbook.md#the-relay-is-stuck
      - alertname: OutboxdEventsLate
        eval_time: 15m
        exp_alerts:
          - exp_labels: { pipeline: p, severity: warning }
            exp_annotations:
              summary: An event of p has waited 15m 0s
              runbook_url: docs/runbook.md#events-are-late
      - alertname: OutboxdWalHeld
        eval_time: 15m
        exp_alerts:
          - exp_labels: { pipeline: p, severity: warning }
            exp_annotations:
              summary: The slot of p holds 20GiB of WAL
              runbook_url: docs/runbook.md#the-slot-holds-too-much-wal
      - alertname: OutboxdSlotNearInvalidation
        eval_time: 15m
        exp_alerts:
          - exp_labels: { pipeline: p, severity: critical }
            exp_annotations:
              summary: Postgres invalidates the slot of p after 1GiB more WAL
              runbook_url: docs/runbook.md#the-slot-holds-too-much-wal
      - alertname: OutboxdEventsParked
        eval_time: 15m
        exp_alerts:
          - exp_labels: { pipeline: p, severity: warning }
            exp_annotations:
              summary: "Events of p are parked: 3"
              runbook_url: docs/runbook.md#events-are-parked
      - alertname: OutboxdReplayWindowGone
        eval_time: 15m
        exp_alerts:
          - exp_labels: { pipeline: p, severity: warning }
            exp_annotations:
              summary: Pipeline p has no replay window
              runbook_url: docs/runbook.md#the-replay-window-is-gone

  - name: an alarm counts only if it lasts
    interval: 1m
    input_series:
      - { series: 'outboxd_alarms{pipeline="p", cause="marking"}', values: 0x5 1x20 }
      - { series: 'outboxd_alarms{pipeline="p", cause="waiting"}', values: 0x13 1 1 0x10 }
    alert_rule_test:
      - alertname: OutboxdAlarm
        eval_time: 15m
        exp_alerts:
          - exp_labels: { pipeline: p, cause: marking, severity: warning }
            exp_annotations:
              summary: Pipeline p has the alarm marking
              runbook_url: docs/runbook.md#alarms
