use outboxd_config as config;

use super::{Address, Cause, Holds, QUEUED};

/// A replay's request that the leader send nothing to some topics.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct TopicHold {
    pub(crate) seq: i64,
    /// `None` is every topic.
    pub(crate) topics: Option<Vec<String>>,
    /// The leader has recorded where it began to hold.
    pub(crate) acknowledged: bool,
}

/// What the leader knows of the parked events, those not stored yet included. Pure.
#[derive(Debug, Default)]
pub(crate) struct Lot {
    pub(crate) holds: Holds,
    pub(crate) topic_holds: Vec<TopicHold>,
    pub(crate) events: u64,
    pub(crate) bytes: u64,
}

impl Lot {
    pub(crate) fn add(&mut self, address: &Address, size: usize) {
        self.holds.hold(address);
        self.events += 1;
        self.bytes += size as u64;
    }

    pub(crate) fn remove(&mut self, address: &Address, size: usize) {
        self.holds.release(address);
        self.events = self.events.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(size as u64);
    }

    /// Why an event has to wait, if it does. A new one waits behind every parked event of its key, and a
    /// parked one only behind those `ahead` of it.
    #[inline]
    pub(crate) fn hindrance(
        &self,
        topic: &str,
        key: Option<&[u8]>,
        ahead: Option<&Holds>,
    ) -> Option<(Cause, String)> {
        if ahead.unwrap_or(&self.holds).blocks(Some(topic), key) {
            return Some((Cause::Queued, QUEUED.to_owned()));
        }
        self.holds_topic(topic).then(|| (Cause::Held, format!("a replay holds topic {topic}")))
    }

    #[inline]
    fn holds_topic(&self, topic: &str) -> bool {
        self.topic_holds
            .iter()
            .any(|hold| hold.topics.as_ref().is_none_or(|topics| topics.iter().any(|held| held == topic)))
    }

    #[inline]
    pub(crate) fn is_full(&self, limits: &config::Parking) -> bool {
        self.events > 0 && (self.events >= limits.max_events || self.bytes >= limits.max_size)
    }
}
