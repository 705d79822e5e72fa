//! What the brokers hold: partitions, what they know of each producer, and transactions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::events::Id;

#[derive(Default)]
pub(crate) struct Kafka {
    pub(crate) topics: BTreeMap<&'static str, Topic>,
    /// Every record that was ever appended, in that order.
    pub(crate) records: Vec<Record>,
    /// The events that a consumer can read.
    pub(crate) delivered: BTreeSet<Id>,
    pub(crate) transactions: BTreeMap<String, Transaction>,
    pub(crate) note: Option<Vec<u8>>,
    /// Someone has mended whatever made the broker refuse records.
    pub(crate) is_mended: bool,
    pub(crate) producers: usize,
    pub(crate) failed_fences: usize,
}

#[derive(Default)]
pub(crate) struct Topic {
    pub(crate) exists: bool,
    pub(crate) is_compacted: bool,
    pub(crate) max_message_bytes: usize,
    pub(crate) partitions: Vec<Partition>,
}

#[derive(Default)]
pub(crate) struct Partition {
    pub(crate) is_down: bool,
    /// The next sequence number of each producer. From one that it does not know, a broker takes any.
    pub(crate) sequences: BTreeMap<usize, u64>,
}

pub(crate) struct Record {
    pub(crate) id: Id,
    pub(crate) partition: i32,
    pub(crate) status: Status,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Open,
    Visible,
    Aborted,
}

/// One transactional id.
#[derive(Default)]
pub(crate) struct Transaction {
    /// The only producer that is not fenced.
    pub(crate) holder: Option<usize>,
    /// Indexes into the records.
    pub(crate) open: Vec<usize>,
    pub(crate) opened_at: Duration,
    /// The partitions that have yet to take the marker of the last transaction.
    pub(crate) awaited: Vec<(&'static str, i32)>,
}

impl Kafka {
    pub(crate) fn partition(&mut self, topic: &str, partition: i32) -> &mut Partition {
        &mut self.topics.get_mut(topic).expect("the topic was described").partitions[partition as usize]
    }
}
