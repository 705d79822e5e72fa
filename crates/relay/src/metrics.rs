//! What a running relay tells about itself. Every metric's name stands here.

use std::collections::HashSet;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use outboxd_checkpoint::Progress;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::alarms::{Alarms, Cause};
use crate::status::Vitals;

const STUCK_AFTER: Duration = Duration::from_secs(10);
/// More log than an idle relay lets pass without a checkpoint.
const IDLE_LAG: u64 = 1 << 20;
/// Topics beyond this many share one label.
const TOPIC_LABELS: usize = 256;
/// No legal topic has this name.
const OTHER_TOPICS: &str = "(other)";

const LATENCY_BUCKETS: [f64; 17] =
    [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0];

type Labels = [(&'static str, String); 1];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Connecting,
    Standby,
    Leader,
}

#[derive(Debug)]
pub struct Metrics {
    pub events: Family<Labels, Counter>,
    pub bytes: Family<Labels, Counter>,
    pub latency: Histogram,
    pub errors: Counter,
    pub parked_events: Gauge,
    pub parked_bytes: Gauge,
    pub backfill_done: Gauge,
    pub backfill_total: Gauge,
    pub alarms: Alarms,
    /// When the oldest event read and not yet acknowledged committed, in Unix microseconds; zero without one.
    oldest_unsent: AtomicI64,
    condition: Mutex<Condition>,
}

#[derive(Debug, Default)]
struct Condition {
    role: Role,
    trouble: Option<String>,
    labelled_topics: HashSet<String>,
    pipeline: String,
    reading: Option<Reading>,
    /// Since when there has been work to do and no progress stored.
    waiting_since: Option<Instant>,
}

/// What Postgres says of the pipeline.
#[derive(Debug, Clone, Default)]
pub(crate) struct Reading {
    pub(crate) vitals: Vitals,
    /// `None` if the replay window is turned off.
    pub(crate) window_is_open: Option<bool>,
    pub(crate) progress: Progress,
    pub(crate) backfill_total: u64,
}

impl Condition {
    fn handle_reading(&mut self, reading: Option<Reading>, has_unsent: bool, now: Instant) {
        let is_waiting = reading.as_ref().zip(self.reading.as_ref()).is_some_and(|(new, old)| {
            let has_work = has_unsent
                || new.progress.backfill < new.backfill_total
                || new.vitals.lag_bytes > IDLE_LAG
                || new.vitals.reader_waits_for_standby;
            has_work && new.progress == old.progress && self.role != Role::Standby
        });
        self.waiting_since = is_waiting.then(|| self.waiting_since.unwrap_or(now));
        self.reading = reading;
    }

    fn readiness(&self, now: Instant) -> Result<Role, String> {
        let waited = self.waiting_since.map_or(Duration::ZERO, |since| now - since);
        match (&self.trouble, self.role) {
            (Some(trouble), _) => Err(trouble.clone()),
            (None, Role::Connecting) => Err("starting".to_owned()),
            (None, Role::Leader) if waited > STUCK_AFTER => Err(format!(
                "there is work to do, and no progress for {}s; see `outboxd status`",
                waited.as_secs()
            )),
            (None, role) => Ok(role),
        }
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            events: Family::default(),
            bytes: Family::default(),
            latency: Histogram::new(LATENCY_BUCKETS),
            errors: Counter::default(),
            parked_events: Gauge::default(),
            parked_bytes: Gauge::default(),
            backfill_done: Gauge::default(),
            backfill_total: Gauge::default(),
            alarms: Alarms::default(),
            oldest_unsent: AtomicI64::default(),
            condition: Mutex::default(),
        }
    }
}

impl Metrics {
    /// In Prometheus's text format. Figures that are not known are left out.
    pub fn encode(&self) -> String {
        let (role, pipeline, reading) = {
            let condition = self.condition();
            (condition.role, condition.pipeline.clone(), condition.reading.clone())
        };
        let mut registry =
            Registry::with_prefix_and_labels("outboxd", [("pipeline".into(), pipeline.into())].into_iter());
        registry.register("events", "Events that Kafka has acknowledged", self.events.clone());
        registry.register("event_bytes", "Size of those events before compression", self.bytes.clone());
        registry.register("latency_seconds", "Time from commit to acknowledgement", self.latency.clone());
        registry.register("errors", "Failures that made the relay reconnect", self.errors.clone());
        let roles = Family::<[(&str, &str); 1], Gauge>::default();
        for (name, each) in
            [("connecting", Role::Connecting), ("standby", Role::Standby), ("leader", Role::Leader)]
        {
            roles.get_or_create(&[("role", name)]).set((each == role).into());
        }
        registry.register("role", "1 for the role that this process has", roles);

        let (alarms, standing) = (Family::<[(&str, &str); 1], Gauge>::default(), self.alarms.list());
        for (cause, name) in Cause::ALL {
            let count = standing.iter().filter(|alarm| alarm.cause == cause).count();
            alarms.get_or_create(&[("cause", name)]).set(count as i64);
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
            self.oldest_unsent_age().as_secs_f64(),
        );
        gauge("parked_events", "Events that stand parked", self.parked_events.get() as f64);
        gauge("parked_bytes", "Size of the parked events", self.parked_bytes.get() as f64);
        gauge("backfill_done_rows", "Backfill rows published", self.backfill_done.get() as f64);
        gauge("backfill_rows", "Backfill rows in all", self.backfill_total.get() as f64);
        if let Some(Reading { vitals, window_is_open, .. }) = reading {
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

    /// Fails, with the reason, while this process is starting or stuck. An idle leader and a standby are ready.
    pub fn readiness(&self) -> Result<Role, String> {
        match self.alarms.list().into_iter().find(|alarm| alarm.cause.is_fault()) {
            Some(alarm) => Err(alarm.message),
            None => self.condition().readiness(Instant::now()),
        }
    }

    pub fn role(&self) -> Role {
        self.condition().role
    }

    /// Why events are not flowing, if the relay knows.
    pub fn trouble(&self) -> Option<String> {
        self.condition().trouble.clone()
    }

    /// How long ago the oldest event that has been read but not acknowledged committed.
    pub fn oldest_unsent_age(&self) -> Duration {
        match self.oldest_unsent.load(Relaxed) {
            0 => Duration::ZERO,
            committed_at => micros_between(committed_at, unix_micros()),
        }
    }

    pub(crate) fn set_role(&self, role: Role) {
        self.condition().role = role;
        if role != Role::Leader {
            self.alarms.clear();
        }
        if role == Role::Standby {
            // From here on, these are for another process to report.
            self.set_oldest_unsent(None);
            for gauge in [&self.parked_events, &self.parked_bytes, &self.backfill_done, &self.backfill_total]
            {
                gauge.set(0);
            }
        }
    }

    pub(crate) fn set_pipeline(&self, name: &str) {
        name.clone_into(&mut self.condition().pipeline);
    }

    /// `None` where Postgres cannot be asked, or holds no state yet.
    pub(crate) fn handle_reading(&self, reading: Option<Reading>, now: Instant) {
        self.condition().handle_reading(reading, self.oldest_unsent.load(Relaxed) != 0, now);
    }

    /// Returns whether that is news.
    pub(crate) fn set_trouble(&self, trouble: Option<String>) -> bool {
        let mut condition = self.condition();
        let changed = condition.trouble != trouble;
        condition.trouble = trouble;
        changed
    }

    pub(crate) fn set_oldest_unsent(&self, committed_at: Option<i64>) {
        self.oldest_unsent.store(committed_at.unwrap_or(0), Relaxed);
    }

    pub(crate) fn count_delivered(&self, topic: &str, events: u64, bytes: u64) {
        let topics = &mut self.condition().labelled_topics;
        let labelled =
            topics.contains(topic) || topics.len() < TOPIC_LABELS && topics.insert(topic.to_owned());
        let labels = [("topic", if labelled { topic } else { OTHER_TOPICS }.to_owned())];
        self.events.get_or_create(&labels).inc_by(events);
        self.bytes.get_or_create(&labels).inc_by(bytes);
    }

    fn condition(&self) -> MutexGuard<'_, Condition> {
        self.condition.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn unix_micros() -> i64 {
    jiff::Timestamp::now().as_microsecond()
}

/// Zero where the database's clock is ahead of ours.
pub(crate) fn micros_between(earlier: i64, later: i64) -> Duration {
    Duration::from_micros(later.saturating_sub(earlier).max(0) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leader_with_work_and_no_progress_is_stuck() {
        let is_ready = |role, has_unsent, step: i64| {
            let (mut condition, start) = (Condition { role, ..Condition::default() }, Instant::now());
            for second in 0..60 {
                let progress = Progress { parked: second * step, ..Progress::default() };
                let now = start + Duration::from_secs(second as u64);
                condition.handle_reading(Some(Reading { progress, ..Reading::default() }), has_unsent, now);
            }
            condition.readiness(start + Duration::from_secs(60)).is_ok()
        };
        assert!(!is_ready(Role::Leader, true, 0));
        assert!(is_ready(Role::Leader, true, 1), "a backlog that moves");
        assert!(is_ready(Role::Leader, false, 0), "idle");
        assert!(is_ready(Role::Standby, true, 0));
    }

    #[test]
    fn topic_labels_are_bounded() {
        let metrics = Metrics::default();
        (0..1000).for_each(|topic| metrics.count_delivered(&format!("topic-{topic}"), 1, 1));
        let text = metrics.encode();
        assert_eq!(text.matches("outboxd_events_total{").count(), TOPIC_LABELS + 1);
        assert!(text.contains(r#"topic="(other)"} 744"#), "{text}");
    }
}
