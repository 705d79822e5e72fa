//! What one publisher's failure teaches the next.
//!
//! The broker refuses whole batches, without naming the record at fault. So after a refusal the
//! topic's records go one at a time, and only a record that is refused alone counts as refused.

use std::collections::{BTreeSet, HashMap};

use outboxd_router::Record;
use xxhash_rust::xxh3::Xxh3Default;

use crate::facts::Stalls;

#[derive(Debug, Default)]
pub struct Precautions {
    /// How many of each topic's records have to go one at a time, from where a restart would begin. It outlasts any
    /// number of publishers, or two topics that fail in turn would each cancel the other's search.
    pub(crate) to_isolate: HashMap<String, u64>,
    /// The broker's reason for each record that it refused alone, by [`digest`].
    pub(crate) refusals: HashMap<u64, String>,
    /// Topics that took records at some time.
    pub(crate) working_topics: BTreeSet<String>,
    pub(crate) stalls: Stalls,
}

impl Precautions {
    /// Forgets which records the broker refused. Call this before they are stored as parked, or `parked retry`
    /// would reuse the old refusal without sending.
    pub fn forget_refusals(&mut self) {
        self.refusals.clear();
    }

    #[inline]
    pub(crate) fn refusal(&self, record: &Record<'_>) -> Option<String> {
        if self.refusals.is_empty() { None } else { self.refusals.get(&digest(record)).cloned() }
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
