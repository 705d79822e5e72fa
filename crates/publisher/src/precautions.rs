//! What one publisher's failure teaches the next. Pure.
//!
//! The broker refuses whole batches, without naming the record at fault. So after a refusal the
//! topic's records go one at a time, and only a record that is refused alone is convicted.

use std::collections::{HashMap, HashSet};

use outboxd_router::Record;
use xxhash_rust::xxh3::Xxh3Default;

use crate::outage::Stalls;

#[derive(Debug, Default)]
pub struct Precautions {
    /// How many more of each topic's records go one at a time.
    suspects: HashMap<String, u64>,
    /// The broker's reason, by record digest.
    convicts: HashMap<u64, String>,
    /// Topics that took records at some time.
    pub(crate) proven: HashSet<String>,
    pub(crate) stalls: Stalls,
}

impl Precautions {
    /// Forgets which records the broker refused. Call this after they are parked, or `parked retry` would
    /// reuse the old refusal without sending.
    pub fn pardon(&mut self) {
        self.convicts.clear();
    }

    pub(crate) fn suspect(&mut self, topic: &str, records: u64) {
        self.suspects.insert(topic.to_owned(), records);
    }

    pub(crate) fn take_suspicion(&mut self, topic: &str) -> u64 {
        self.suspects.remove(topic).unwrap_or(0)
    }

    pub(crate) fn convict(&mut self, digest: u64, reason: String) {
        self.convicts.insert(digest, reason);
    }

    #[inline]
    pub(crate) fn conviction(&self, record: &Record<'_>) -> Option<String> {
        if self.convicts.is_empty() { None } else { self.convicts.get(&digest(record)).cloned() }
    }
}

pub(crate) fn digest(record: &Record<'_>) -> u64 {
    let mut hasher = Xxh3Default::new();
    let headers = record.headers.iter().map(|(_, value)| *value);
    for part in [Some(record.topic.as_bytes()), record.key, record.value].into_iter().chain(headers) {
        hasher.update(&part.map_or(usize::MAX, <[u8]>::len).to_le_bytes());
        hasher.update(part.unwrap_or_default());
    }
    hasher.digest()
}
