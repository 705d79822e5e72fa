//! What a publisher knows of one topic, and where a record goes in it.

use std::time::Instant;

use outboxd_router::Record;

use crate::facts::BATCH_OVERHEAD;
use crate::lane::Lane;
use crate::{Outage, Outgoing, TopicFacts, Unavailable};

/// Keyless records stay on one partition for this many bytes, so that they batch.
const STICKY_BYTES: usize = 64 << 10;

/// Where a record goes.
#[derive(Debug, Clone, Copy)]
pub struct Placement {
    pub(crate) topic: usize,
    pub(crate) partition: i32,
    pub(crate) size: usize,
    /// The topic is known to keep only the last value of each key.
    pub is_compacted: bool,
}

/// Why a record cannot be sent.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    /// The topic cannot take this record.
    #[error("{0}")]
    Record(String),
    /// The topic takes no record for now.
    #[error("topic {0} {1}")]
    Topic(String, Unavailable),
    /// The record's partition takes no record for now.
    #[error("partition {1} of topic {0} {2}")]
    Partition(String, i32, Outage),
}

impl Rejection {
    /// Whether the same record may be taken later.
    pub fn may_heal(&self) -> bool {
        !matches!(self, Self::Record(_))
    }
}

pub(crate) struct Topic<H> {
    pub(crate) name: String,
    pub(crate) facts: Result<TopicFacts, Unavailable>,
    pub(crate) checked: Instant,
    /// When it was last seen to be another topic than before, under the same name.
    pub(crate) replaced: Option<Instant>,
    /// Made when the topic is first available, since librdkafka polls for every topic that has one.
    pub(crate) handle: Option<H>,
    pub(crate) partitions: Vec<Partition>,
    /// A record has been meant for it since it was last seen available.
    pub(crate) is_wanted: bool,
    /// We have asked the broker to create it.
    pub(crate) was_requested: bool,
    /// It has been looked at since the updates were last taken.
    pub(crate) is_unreported: bool,
    /// Records that are still to be acknowledged one at a time.
    pub(crate) isolated: u64,
    /// Whether `isolated` counts down from what the precautions ask for.
    pub(crate) has_taken_precautions: bool,
    /// Records sent since the last point that a restart cannot go back behind.
    pub(crate) unsettled: u64,
    /// Records and bytes acknowledged since they were last collected.
    pub(crate) delivered: (u64, u64),
    batch_size: usize,
    keyless_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Partition {
    pub(crate) lane: Lane<(Box<QueuedRecord>, usize)>,
    pub(crate) outage: Option<Outage>,
    pub(crate) last_acknowledged: Option<u64>,
}

impl<H> Topic<H> {
    pub(crate) fn new(name: String, checked: Instant, batch_size: usize) -> Self {
        Self {
            name,
            facts: Err(Unavailable::Missing),
            checked,
            replaced: None,
            handle: None,
            partitions: Vec::new(),
            is_wanted: true,
            was_requested: false,
            is_unreported: false,
            isolated: 0,
            has_taken_precautions: false,
            unsettled: 0,
            delivered: (0, 0),
            batch_size,
            keyless_bytes: 0,
        }
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.facts.is_ok() && self.partitions.iter().all(|partition| partition.outage.is_none())
    }

    /// How many bytes a partition may have in flight.
    #[inline]
    pub(crate) fn window(&self) -> usize {
        match &self.facts {
            _ if self.isolated > 0 => 0,
            // The limit applies to batches, whose size librdkafka sets for all topics at once.
            Ok(TopicFacts { max_message_bytes: Some(limit), .. }) if *limit < self.batch_size => {
                limit.saturating_sub(BATCH_OVERHEAD)
            }
            _ => usize::MAX,
        }
    }

    /// Picks one of the topic's `count` partitions. A record that may go anywhere avoids the unavailable ones.
    #[inline]
    pub(crate) fn partition_for(
        &mut self,
        record: &Record<'_>,
        size: usize,
        count: i32,
    ) -> Result<i32, Rejection> {
        let partition = record
            .partition
            .or_else(|| record.partitioner.partition(record.key, count))
            .unwrap_or_else(|| {
                self.keyless_bytes = self.keyless_bytes.wrapping_add(size);
                let turn = (self.keyless_bytes / STICKY_BYTES % count as usize) as i32;
                (turn..count)
                    .chain(0..turn)
                    .find(|it| self.partitions[*it as usize].outage.is_none())
                    .unwrap_or(turn)
            });
        match self.partitions[partition as usize].outage {
            None => Ok(partition),
            Some(outage) => Err(Rejection::Partition(self.name.clone(), partition, outage)),
        }
    }

    /// The broker may have forgotten this producer, so each partition's next record goes alone.
    pub(crate) fn reset_lanes(&mut self) {
        self.partitions.iter_mut().for_each(|partition| partition.lane.reset());
    }
}

/// A record that waits in its lane.
pub(crate) struct QueuedRecord {
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(String, Option<Vec<u8>>)>,
    timestamp: Option<i64>,
}

impl QueuedRecord {
    pub(crate) fn new(record: &Record<'_>) -> Box<Self> {
        Box::new(Self {
            key: record.key.map(<[u8]>::to_vec),
            value: record.value.map(<[u8]>::to_vec),
            headers: record
                .headers
                .iter()
                .map(|(name, value)| ((*name).to_owned(), value.map(<[u8]>::to_vec)))
                .collect(),
            timestamp: record.timestamp,
        })
    }

    pub(crate) fn send<R>(&self, partition: i32, produce: impl FnOnce(Outgoing<'_>) -> R) -> R {
        let Self { key, value, headers, timestamp } = self;
        let headers = &Vec::from_iter(headers.iter().map(|(name, value)| (name.as_str(), value.as_deref())));
        produce(Outgoing {
            partition,
            key: key.as_deref(),
            value: value.as_deref(),
            headers,
            timestamp: *timestamp,
        })
    }
}
