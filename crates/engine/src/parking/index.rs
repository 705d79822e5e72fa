use super::{Address, BlockedKeys, Cause, QUEUED};

/// A replay's request that the leader send nothing to some topics.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicHold {
    pub seq: i64,
    /// `None` is every topic.
    pub topics: Option<Vec<String>>,
    /// The leader has stored the position at which it stopped sending to them.
    pub acknowledged: bool,
}

impl TopicHold {
    #[inline]
    pub fn covers(&self, topic: &str) -> bool {
        self.topics.as_ref().is_none_or(|topics| topics.iter().any(|held| held == topic))
    }
}

/// What the leader knows of the parked events, including those that are not stored yet.
#[derive(Debug, Default)]
pub struct ParkedIndex {
    pub topic_holds: Vec<TopicHold>,
    pub(super) keys: BlockedKeys,
    pub(crate) events: u64,
    pub(crate) bytes: u64,
}

impl ParkedIndex {
    pub fn add(&mut self, address: &Address, size: usize) {
        self.keys.add(address);
        self.events += 1;
        self.bytes += size as u64;
    }

    pub(crate) fn remove(&mut self, address: &Address, size: usize) {
        self.keys.remove(address);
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
        ahead: Option<&BlockedKeys>,
    ) -> Option<(Cause, String)> {
        if ahead.unwrap_or(&self.keys).blocks(Some(topic), key) {
            return Some((Cause::Queued, QUEUED.to_owned()));
        }
        let is_held = self.topic_holds.iter().any(|hold| hold.covers(topic));
        is_held.then(|| (Cause::Held, format!("a replay holds topic {topic}")))
    }
}
