//! What a running engine tells about itself.

use std::collections::HashSet;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

use crate::alarms::Alarms;

/// Topics beyond this many share one label.
const TOPIC_LABELS: usize = 256;
/// No legal topic has this name.
const OTHER_TOPICS: &str = "(other)";

const LATENCY_BUCKETS: [f64; 17] =
    [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0];

type Labels = [(&'static str, String); 1];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    #[default]
    Connecting,
    Standby,
    Leader,
}

#[derive(Debug, Default)]
pub struct Metrics {
    pub events: Family<Labels, Counter>,
    pub bytes: Family<Labels, Counter>,
    pub latency: Latency,
    pub errors: Counter,
    pub parked_events: Gauge,
    pub parked_bytes: Gauge,
    pub waiting_rows: Gauge,
    pub overdue_rows: Gauge,
    pub backfill_done: Gauge,
    pub backfill_total: Gauge,
    pub alarms: Alarms,
    /// Rises for as long as the leader cannot rule out that something in the database is changing.
    pub changes: Counter,
    /// When the oldest event read and not yet acknowledged committed, in Unix microseconds; zero without one.
    oldest_unsent: AtomicI64,
    condition: Mutex<Condition>,
}

/// Seconds from commit to acknowledgement.
#[derive(Debug)]
pub struct Latency(pub Histogram);

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new(LATENCY_BUCKETS))
    }
}

#[derive(Debug, Default)]
struct Condition {
    role: Role,
    trouble: Option<String>,
    labelled_topics: HashSet<String>,
}

impl Metrics {
    pub fn role(&self) -> Role {
        self.condition.lock().role
    }

    /// Why events are not flowing, if the relay knows.
    pub fn trouble(&self) -> Option<String> {
        self.condition.lock().trouble.clone()
    }

    /// When the oldest event that has been read but not acknowledged committed, in Unix microseconds.
    pub fn oldest_unsent(&self) -> Option<i64> {
        Some(self.oldest_unsent.load(Relaxed)).filter(|committed_at| *committed_at != 0)
    }

    pub(crate) fn set_role(&self, role: Role) {
        self.condition.lock().role = role;
        if role != Role::Leader {
            self.alarms.clear();
        }
        if role == Role::Standby {
            // From here on, these are for another process to report.
            self.set_oldest_unsent(None);
            for gauge in [
                &self.parked_events,
                &self.parked_bytes,
                &self.waiting_rows,
                &self.overdue_rows,
                &self.backfill_done,
                &self.backfill_total,
            ] {
                gauge.set(0);
            }
        }
    }

    /// Returns whether that is news.
    pub(crate) fn set_trouble(&self, trouble: Option<String>) -> bool {
        std::mem::replace(&mut self.condition.lock().trouble, trouble.clone()) != trouble
    }

    pub(crate) fn set_oldest_unsent(&self, committed_at: Option<i64>) {
        self.oldest_unsent.store(committed_at.unwrap_or(0), Relaxed);
    }

    pub(crate) fn count_delivered(&self, topic: &str, events: u64, bytes: u64) {
        let topics = &mut self.condition.lock().labelled_topics;
        let labelled =
            topics.contains(topic) || topics.len() < TOPIC_LABELS && topics.insert(topic.to_owned());
        let labels = [("topic", if labelled { topic } else { OTHER_TOPICS }.to_owned())];
        self.events.get_or_create(&labels).inc_by(events);
        self.bytes.get_or_create(&labels).inc_by(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topic_labels_are_bounded() {
        let metrics = Metrics::default();
        (0..1000).for_each(|topic| metrics.count_delivered(&format!("topic-{topic}"), 1, 1));
        assert_eq!(metrics.condition.lock().labelled_topics.len(), TOPIC_LABELS);
        assert_eq!(metrics.events.get_or_create(&[("topic", OTHER_TOPICS.to_owned())]).get(), 744);
    }
}
