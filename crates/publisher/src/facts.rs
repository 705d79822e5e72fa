//! What the metadata says of a topic, and so which records the broker would not take.

use std::collections::{BTreeSet, HashMap};

use outboxd_base::Runtime;
use outboxd_router::Record;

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

/// How the metadata shows one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Replicas {
    /// Negative without a leader.
    pub leader: i32,
    pub in_sync: usize,
    pub assigned: usize,
}

/// Why a partition takes no records. Each of these can heal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Outage {
    #[error("has no leader; bring back a broker that holds it")]
    NoLeader,
    #[error("has fewer replicas in sync than min.insync.replicas; bring back the brokers that hold it")]
    TooFewReplicas,
    #[error("is led by broker {0}, which does not answer; check that broker, and the way to it")]
    SilentLeader(i32),
}

/// What records that went unacknowledged have shown, beyond what the metadata says.
#[derive(Debug, Clone, Default)]
pub(crate) struct Stalls {
    /// Brokers that the cluster takes for alive, and that do not answer us.
    pub(crate) brokers: BTreeSet<i32>,
    pub(crate) partitions: BTreeSet<(String, i32)>,
}

impl TopicFacts {
    pub fn new(id: Option<String>, layout: Vec<Replicas>, settings: &HashMap<String, String>) -> Self {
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

    /// The partitions that the metadata shows to be unavailable.
    pub fn outages(&self) -> impl Iterator<Item = (i32, Outage)> {
        (0..self.partitions)
            .filter_map(|partition| Some((partition, self.outage("", partition, &Stalls::default())?)))
    }

    pub(crate) fn outage(&self, topic: &str, partition: i32, stalls: &Stalls) -> Option<Outage> {
        let Replicas { leader, in_sync, assigned } = *self.layout.get(partition as usize)?;
        // Since Kafka 3.7, a partition needs no more replicas in sync than it has. We may also not be
        // allowed to read the setting. So the stricter reading applies only once a record has stalled.
        let needed = match stalls.partitions.contains(&(topic.to_owned(), partition)) {
            true => self.min_insync_replicas.unwrap_or(assigned),
            false => self.min_insync_replicas.unwrap_or(0).min(assigned),
        };
        if leader < 0 {
            Some(Outage::NoLeader)
        } else if in_sync < needed {
            Some(Outage::TooFewReplicas)
        } else {
            stalls.brokers.contains(&leader).then_some(Outage::SilentLeader(leader))
        }
    }

    /// Why the topic cannot take this record, of `size` bytes, where the client allows `client_limit`.
    #[inline]
    pub fn objection<R: Runtime>(
        &self,
        record: &Record<'_>,
        size: usize,
        client_limit: usize,
    ) -> Option<String> {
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
        let ahead = timestamp.saturating_sub(R::unix_micros() / 1000);
        (ahead > after || ahead.saturating_neg() > before).then(|| {
            format!("timestamp {timestamp} is further from now than topic {topic}'s message.timestamp.*.max.ms allow")
        })
    }
}

/// At least what the record takes in an uncompressed batch.
#[inline]
pub fn record_size(record: &Record<'_>) -> usize {
    let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
    let headers = record.headers.iter().map(|(name, value)| HEADER_OVERHEAD + name.len() + length(*value));
    RECORD_OVERHEAD + length(record.key) + length(record.value) + headers.sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(min_insync: Option<&str>, leader: i32, in_sync: usize, assigned: usize) -> TopicFacts {
        let settings = min_insync.map(|least| ("min.insync.replicas".to_owned(), least.to_owned()));
        TopicFacts::new(None, vec![Replicas { leader, in_sync, assigned }], &settings.into_iter().collect())
    }

    #[test]
    fn a_partition_in_doubt_is_unavailable_only_after_a_stall() {
        let stalled = Stalls { partitions: [("t".to_owned(), 0)].into(), brokers: [7].into() };
        let cases = [
            (facts(Some("2"), 1, 2, 3), None, None),
            (facts(Some("2"), -1, 0, 3), Some(Outage::NoLeader), Some(Outage::NoLeader)),
            (facts(Some("2"), 1, 1, 3), Some(Outage::TooFewReplicas), Some(Outage::TooFewReplicas)),
            (facts(Some("2"), 1, 1, 1), None, Some(Outage::TooFewReplicas)),
            (facts(None, 1, 1, 3), None, Some(Outage::TooFewReplicas)),
            (facts(Some("2"), 7, 3, 3), None, Some(Outage::SilentLeader(7))),
        ];
        for (facts, before, after) in cases {
            assert_eq!(facts.outage("t", 0, &Stalls::default()), before, "{facts:?}");
            assert_eq!(facts.outage("t", 0, &stalled), after, "{facts:?}");
        }
    }
}
