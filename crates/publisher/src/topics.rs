//! The topics that a publisher has met, kept fresh in the background.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashMapExt};
use outboxd_router::Record;
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::native::{Outgoing, TopicHandle};
use crate::topic::BATCH_OVERHEAD;
use crate::{Error, Lane, Producer, TopicFacts, Unavailable};

const REFRESH_AVAILABLE: Duration = Duration::from_secs(30);
const REFRESH_UNAVAILABLE: Duration = Duration::from_secs(2);
const REFRESH_AT_ONCE: usize = 64;
/// Keyless records stay on one partition for this many bytes, so that they batch.
const STICKY_BYTES: usize = 64 << 10;

type Described = Result<TopicFacts, Unavailable>;

pub(crate) struct Topic {
    pub(crate) name: String,
    pub(crate) facts: Described,
    pub(crate) checked: Instant,
    /// Made when the topic is first available, since librdkafka polls for every topic that has one.
    pub(crate) handle: Option<TopicHandle>,
    pub(crate) lanes: Vec<Lane<(Box<Waiting>, usize)>>,
    /// Records that are still to be acknowledged one at a time.
    pub(crate) suspicion: u64,
    /// Records sent since the last point that a restart cannot go back behind.
    pub(crate) unsettled: u64,
    /// Records and bytes acknowledged since they were last collected.
    pub(crate) delivered: (u64, u64),
    batch_size: usize,
    keyless_bytes: usize,
}

impl Topic {
    /// How many bytes a partition may have in flight.
    #[inline]
    pub(crate) fn window(&self) -> usize {
        match &self.facts {
            _ if self.suspicion > 0 => 0,
            // The limit applies to batches, whose size librdkafka sets for all topics at once.
            Ok(TopicFacts { max_message_bytes: Some(limit), .. }) if *limit < self.batch_size => {
                limit.saturating_sub(BATCH_OVERHEAD)
            }
            _ => usize::MAX,
        }
    }

    #[inline]
    pub(crate) fn partition_for(&mut self, record: &Record<'_>, size: usize, partitions: i32) -> i32 {
        record.partition.or_else(|| record.partitioner.partition(record.key, partitions)).unwrap_or_else(
            || {
                self.keyless_bytes = self.keyless_bytes.wrapping_add(size);
                (self.keyless_bytes / STICKY_BYTES % partitions as usize) as i32
            },
        )
    }
}

/// A record that waits in its lane.
pub(crate) struct Waiting {
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(String, Option<Vec<u8>>)>,
    timestamp: Option<i64>,
}

impl Waiting {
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

    pub(crate) fn outgoing(
        &self,
        partition: i32,
    ) -> Outgoing<'_, impl ExactSizeIterator<Item = (&str, Option<&[u8]>)>> {
        let headers = self.headers.iter().map(|(name, value)| (name.as_str(), value.as_deref()));
        Outgoing {
            partition,
            key: self.key.as_deref(),
            value: self.value.as_deref(),
            headers,
            timestamp: self.timestamp,
        }
    }
}

pub(crate) struct Topics {
    producer: Producer,
    indexes: HashMap<String, usize>,
    pub(crate) all: Vec<Topic>,
    refresh: Option<oneshot::Receiver<Vec<(String, Described, Instant)>>>,
    /// An unavailable topic has become available.
    pub(crate) healed: bool,
}

impl Topics {
    pub(crate) fn new(producer: Producer) -> Self {
        Self { producer, indexes: HashMap::new(), all: Vec::new(), refresh: None, healed: false }
    }

    #[inline]
    pub(crate) fn index_of(&self, name: &str) -> Option<usize> {
        self.indexes.get(name).copied()
    }

    pub(crate) async fn look_up(&mut self, name: &str) -> Result<usize, Error> {
        let facts = self.producer.describe(name).await?;
        self.learn(name, facts, Instant::now())
    }

    /// Takes in the last background refresh, and starts the next if a topic is due.
    pub(crate) fn refresh(&mut self, now: Instant) -> Result<(), Error> {
        match self.refresh.as_mut().map(oneshot::Receiver::try_recv) {
            Some(Err(TryRecvError::Empty)) => return Ok(()),
            Some(Ok(described)) => {
                for (name, facts, checked) in described {
                    self.learn(&name, facts, checked)?;
                }
            }
            _ => {}
        }
        let due_at = |topic: &Topic| {
            topic.checked + if topic.facts.is_ok() { REFRESH_AVAILABLE } else { REFRESH_UNAVAILABLE }
        };
        let mut due: Vec<_> = self.all.iter().filter(|topic| due_at(topic) <= now).collect();
        due.sort_by_key(|topic| due_at(topic));
        let names: Vec<_> = due.iter().take(REFRESH_AT_ONCE).map(|topic| topic.name.clone()).collect();
        self.refresh = (!names.is_empty()).then(|| {
            let ((sender, receiver), producer) = (oneshot::channel(), self.producer.clone());
            tokio::task::spawn_blocking(move || {
                // An outage is noticed through the records that it holds up.
                let describe = |name: String| {
                    let asked = Instant::now();
                    producer.describe_blocking(&name).ok().map(|facts| (name, facts, asked))
                };
                sender.send(names.into_iter().map_while(describe).collect())
            });
            receiver
        });
        Ok(())
    }

    fn learn(&mut self, name: &str, facts: Described, checked: Instant) -> Result<usize, Error> {
        let index = *self.indexes.entry(name.to_owned()).or_insert_with(|| {
            self.all.push(Topic {
                name: name.to_owned(),
                facts: facts.clone(),
                checked,
                handle: None,
                lanes: Vec::new(),
                suspicion: 0,
                unsettled: 0,
                delivered: (0, 0),
                batch_size: self.producer.batch_size,
                keyless_bytes: 0,
            });
            self.all.len() - 1
        });
        let topic = &mut self.all[index];
        if checked < topic.checked {
            return Ok(index);
        }
        if let Ok(facts) = &facts {
            self.healed |= topic.facts.is_err();
            topic.lanes.resize_with(topic.lanes.len().max(facts.partitions as usize), Lane::default);
            if topic.handle.is_none() {
                let handle = TopicHandle::new(&self.producer.client, name);
                topic.handle =
                    Some(handle.map_err(|code| Error::Delivery {
                        topic: name.to_owned(),
                        reason: code.to_string(),
                    })?);
            }
        }
        (topic.facts, topic.checked) = (facts, checked);
        Ok(index)
    }
}
