//! The metrics in Prometheus's text format. Every metric's name stands here.

use outboxd_base::{Runtime, Tokio};
use outboxd_engine::Role;
use outboxd_engine::alarms::Cause;
use prometheus_client::encoding::text;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use super::{Monitor, Reading};

impl Monitor {
    /// Figures that are not known are left out.
    pub fn encode(&self) -> String {
        let (metrics, role, seen) = (&self.metrics, self.metrics.role(), self.seen.lock().clone());
        // The database's clock may be ahead of ours.
        let oldest_unsent =
            metrics.oldest_unsent().map_or(0, |at| Tokio::unix_micros().saturating_sub(at).max(0));
        let mut registry = Registry::with_prefix_and_labels(
            "outboxd",
            [("pipeline".into(), seen.pipeline.into())].into_iter(),
        );
        registry.register("events", "Events that Kafka has acknowledged", metrics.events.clone());
        registry.register("event_bytes", "Size of those events before compression", metrics.bytes.clone());
        registry.register(
            "latency_seconds",
            "Time from commit to acknowledgement",
            metrics.latency.0.clone(),
        );
        registry.register("errors", "Failures that made the relay reconnect", metrics.errors.clone());
        let roles = Family::<[(&str, &str); 1], Gauge>::default();
        for each in Role::iter() {
            roles.get_or_create(&[("role", each.into())]).set((each == role).into());
        }
        registry.register("role", "1 for the role that this process has", roles);

        let (alarms, standing) = (Family::<[(&str, &str); 1], Gauge>::default(), metrics.alarms.list());
        for cause in Cause::iter() {
            let count = standing.iter().filter(|alarm| alarm.cause == cause).count();
            alarms.get_or_create(&[("cause", cause.into())]).set(count as i64);
        }
        registry.register(
            "alarms",
            "Faults that the leader knows of; `outboxd status` explains them",
            alarms,
        );

        let mut gauge = |name, help, value: f64| registry.register(name, help, ConstGauge::new(value));
        gauge("ready", "0 while this process is starting or stuck", self.readiness().is_ok().into());
        gauge(
            "oldest_unsent_age_seconds",
            "Age of the oldest event that is read and not acknowledged",
            oldest_unsent as f64 / 1e6,
        );
        gauge("parked_events", "Events that stand parked", metrics.parked_events.get() as f64);
        gauge("parked_bytes", "Size of the parked events", metrics.parked_bytes.get() as f64);
        gauge("waiting_rows", "Rows that wait for their time", metrics.waiting_rows.get() as f64);
        gauge(
            "overdue_rows",
            "Pending rows whose time came over ten seconds ago",
            metrics.overdue_rows.get() as f64,
        );
        gauge("backfill_done_rows", "Backfill rows published", metrics.backfill_done.get() as f64);
        gauge("backfill_rows", "Backfill rows in all", metrics.backfill_total.get() as f64);
        if let Some(Reading { vitals, window_is_open, .. }) = seen.reading {
            gauge("lag_bytes", "WAL written since the stored position", vitals.lag_bytes as f64);
            gauge("wal_held_bytes", "WAL that the slot keeps on disk", vitals.wal_held_bytes as f64);
            if let Some(is_open) = window_is_open {
                gauge("replay_window_open", "0 while the replay window has no slot", is_open.into());
            }
            if let Some(margin) = vitals.wal_margin_bytes {
                gauge(
                    "wal_margin_bytes",
                    "WAL that can be written before the slot is invalidated",
                    margin as f64,
                );
            }
        }

        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = text::encode_registry(&mut text, &registry);
        // The library writes OpenMetrics, which differs in describing a counter without its suffix.
        let counters = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
        counters
            .fold(text.clone(), |text, name| text.replace(&format!(" {name} "), &format!(" {name}_total ")))
    }
}
