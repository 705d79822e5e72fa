//! What a running relay tells about itself. Every metric's name stands here.

use std::collections::HashSet;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// Topics beyond this many share one label.
const TOPIC_LABELS: usize = 256;
/// No legal topic has this name.
const OTHER_TOPICS: &str = "(other)";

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
    /// When the oldest event read and not yet acknowledged committed, in Unix microseconds; zero without one.
    oldest_unsent: AtomicI64,
    condition: Mutex<Condition>,
}

#[derive(Debug, Default)]
struct Condition {
    role: Role,
    trouble: Option<String>,
    labelled_topics: HashSet<String>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            events: Family::default(),
            bytes: Family::default(),
            latency: Histogram::new(exponential_buckets(0.001, 2.0, 20)),
            errors: Counter::default(),
            parked_events: Gauge::default(),
            parked_bytes: Gauge::default(),
            backfill_done: Gauge::default(),
            backfill_total: Gauge::default(),
            oldest_unsent: AtomicI64::default(),
            condition: Mutex::default(),
        }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        registry.register("outboxd_events", "Events that Kafka has acknowledged", self.events.clone());
        registry.register("outboxd_event_bytes", "Their size before compression", self.bytes.clone());
        registry.register(
            "outboxd_latency_seconds",
            "Time from commit to acknowledgement",
            self.latency.clone(),
        );
        registry.register("outboxd_errors", "Failures that made the relay reconnect", self.errors.clone());
        registry.register("outboxd_parked_events", "Events that stand parked", self.parked_events.clone());
        registry.register("outboxd_parked_bytes", "Size of the parked events", self.parked_bytes.clone());
        registry.register(
            "outboxd_backfill_done_rows",
            "Backfill rows published",
            self.backfill_done.clone(),
        );
        registry.register("outboxd_backfill_rows", "Backfill rows in all", self.backfill_total.clone());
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
