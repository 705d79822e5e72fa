//! What the broker would refuse, known before sending. Pure.

use std::collections::HashMap;

use outboxd_router::Record;

use crate::context::unix_millis;
use crate::outage::Replicas;

/// Upper bounds on what the record format adds to a batch, a record and a header.
pub(crate) const BATCH_OVERHEAD: usize = 61;
const RECORD_OVERHEAD: usize = 36;
const HEADER_OVERHEAD: usize = 10;

/// A topic that takes records. Settings that we may not read are `None`, and are left to the broker.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicFacts {
    /// It differs from that of an earlier topic of the same name. `None` if the broker gives topics no ids.
    pub id: Option<String>,
    /// At least one.
    pub partitions: i32,
    /// The fewest replicas of any partition.
    pub replicas: usize,
    pub min_insync_replicas: Option<usize>,
    pub max_message_bytes: Option<usize>,
    pub compacted: Option<bool>,
    /// `None` also where records never expire by age.
    pub retention_ms: Option<i64>,
    /// How far a record's timestamp may lie before and after the broker's clock, in milliseconds.
    timestamp_bounds: Option<(i64, i64)>,
    /// By partition.
    pub(crate) layout: Vec<Replicas>,
}

/// Why a topic takes no records for now. Either may heal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    #[error("does not exist; create it")]
    Missing,
    #[error("may not be written by this Kafka user; grant it Write")]
    Forbidden,
    #[error("has a name that Kafka refuses, perhaps for colliding with another in '.' and '_'")]
    Invalid,
}

impl TopicFacts {
    pub(crate) fn new(id: Option<String>, layout: Vec<Replicas>, settings: &HashMap<String, String>) -> Self {
        fn number<T: std::str::FromStr>(settings: &HashMap<String, String>, name: &str) -> Option<T> {
            settings.get(name)?.parse().ok()
        }
        let policy = settings.get("cleanup.policy");
        let stamped_by_broker =
            settings.get("message.timestamp.type").is_some_and(|kind| kind == "LogAppendTime");
        Self {
            id,
            partitions: layout.len() as i32,
            replicas: layout.iter().map(|replicas| replicas.assigned).min().unwrap_or(0),
            min_insync_replicas: number(settings, "min.insync.replicas"),
            max_message_bytes: number(settings, "max.message.bytes"),
            compacted: policy.map(|policy| policy.contains("compact")),
            retention_ms: number(settings, "retention.ms")
                .filter(|millis| *millis >= 0 && policy.is_some_and(|policy| policy.contains("delete"))),
            timestamp_bounds: number(settings, "message.timestamp.before.max.ms")
                .zip(number(settings, "message.timestamp.after.max.ms"))
                .filter(|_| !stamped_by_broker),
            layout,
        }
    }

    /// Why the topic cannot take this record, of `size` bytes, where the client allows `client_limit`.
    #[inline]
    pub(crate) fn objection(&self, record: &Record<'_>, size: usize, client_limit: usize) -> Option<String> {
        let topic = record.topic;
        let size = size + BATCH_OVERHEAD;
        if let Some(limit) = self.max_message_bytes.filter(|limit| size > *limit) {
            return Some(format!(
                "the record is too large: {size} bytes, and topic {topic} takes {limit}; raise its max.message.bytes"
            ));
        }
        if size > client_limit {
            return Some(format!(
                "the record is too large: {size} bytes, and the property message.max.bytes is {client_limit}"
            ));
        }
        if let Some(partition) =
            record.partition.filter(|partition| !(0..self.partitions).contains(partition))
        {
            return Some(format!(
                "partition {partition} does not exist: topic {topic} has {}",
                self.partitions
            ));
        }
        if record.key.is_none() && self.compacted == Some(true) {
            return Some(format!("the key is null, and topic {topic} is compacted"));
        }
        let (timestamp, (before, after)) = record.timestamp.zip(self.timestamp_bounds)?;
        let ahead = timestamp.saturating_sub(unix_millis());
        (ahead > after || ahead.saturating_neg() > before).then(|| {
            format!("timestamp {timestamp} is further from now than topic {topic}'s message.timestamp.*.max.ms allow")
        })
    }
}

/// At least what the record takes in an uncompressed batch.
#[inline]
pub(crate) fn size(record: &Record<'_>) -> usize {
    let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
    let headers = record.headers.iter().map(|(name, value)| HEADER_OVERHEAD + name.len() + length(*value));
    RECORD_OVERHEAD + length(record.key) + length(record.value) + headers.sum::<usize>()
}
