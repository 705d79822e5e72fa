//! Looks at topics and reads them, and never creates one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_base::{Error, Result};
use outboxd_kafka::{Cluster, Context, Producer, blocking};
use outboxd_publisher::{Transport, Unavailable};
use outboxd_relay::Deployment;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

const TIMEOUT: Duration = Duration::from_secs(20);
/// Longer than a Kafka transaction stays open by default.
const STALL: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(50);

#[derive(Debug, Clone)]
pub(crate) struct Topic {
    pub(super) name: String,
    /// Zero if it does not exist.
    pub(super) partitions: i32,
    /// `None` if its settings may not be read.
    pub(super) compacted: Option<bool>,
    pub(super) retention_ms: Option<i64>,
}

impl Topic {
    pub(crate) fn may_be_compacted(&self) -> bool {
        self.partitions > 0 && self.compacted != Some(false)
    }
}

#[derive(Clone)]
pub(crate) struct Inspector {
    producer: Producer,
    committed: Arc<BaseConsumer<Context>>,
    /// Open transactions do not hide the end of a partition from this one.
    uncommitted: Arc<BaseConsumer<Context>>,
}

impl Inspector {
    pub(crate) async fn connect(deployment: &Deployment) -> Result<Self> {
        let mut kafka = deployment.config.kafka.clone();
        kafka.properties.insert("allow.auto.create.topics".into(), "false".into());
        let cluster = Cluster::new(&kafka)?;
        let producer = Producer::connect(&cluster, None).await?;
        blocking(move || {
            let consumer = |isolation| {
                let consumer = cluster.consumer(&[
                    ("isolation.level", isolation),
                    ("auto.offset.reset", "earliest"),
                    ("queued.min.messages", "20000"),
                    ("queued.max.messages.kbytes", "16384"),
                    ("fetch.queue.backoff.ms", "2"),
                    // Fetches are decompressed whole. A larger batch still comes, alone.
                    ("fetch.max.bytes", "1048576"),
                    ("message.max.bytes", "1048576"),
                    ("receive.message.max.bytes", "1100000000"),
                ])?;
                consumer.poll(Duration::ZERO);
                Ok::<_, Error>(Arc::new(consumer))
            };
            Ok(Self {
                producer,
                committed: consumer("read_committed")?,
                uncommitted: consumer("read_uncommitted")?,
            })
        })
        .await
    }

    pub(crate) async fn describe(&self, name: &str) -> Result<Topic> {
        let unknown = Topic { name: name.to_owned(), partitions: 0, compacted: None, retention_ms: None };
        match self.producer.describe(name).await? {
            Ok(facts) => Ok(Topic {
                partitions: facts.partitions,
                compacted: facts.compacted,
                retention_ms: facts.retention_ms,
                ..unknown
            }),
            Err(Unavailable::Missing | Unavailable::Invalid) => Ok(unknown),
            // A user who may not write may still read.
            Err(Unavailable::Forbidden) => {
                let this = self.clone();
                blocking(move || Ok(Topic { partitions: this.count_partitions(&unknown.name)?, ..unknown }))
                    .await
            }
        }
    }

    /// Visits the committed records that the topic holds now, from `since` (Unix milliseconds) on. Says
    /// of each partition whether reading began at a start that Kafka has moved by deleting. Blocks.
    pub(super) fn read(
        &self,
        topic: &Topic,
        since: Option<i64>,
        mut visit: impl FnMut(&mut BorrowedMessage<'_>) -> Result<()>,
    ) -> Result<Vec<bool>> {
        let failed = |error| unreadable(&topic.name, &error);
        let (mut assignment, mut ends, mut truncated) = (TopicPartitionList::new(), Vec::new(), Vec::new());
        for partition in 0..topic.partitions {
            let (low, end) = self.stable_bounds(&topic.name, partition)?;
            let start = since
                .map_or(Ok(low), |since| self.offset_at(&topic.name, partition, since, end))
                .map_err(failed)?;
            truncated.push(low > 0 && start <= low);
            ends.push((start < end).then_some(end));
            if start < end {
                assignment
                    .add_partition_offset(&topic.name, partition, Offset::Offset(start))
                    .map_err(failed)?;
            }
        }
        self.committed.assign(&assignment).map_err(failed)?;
        let (mut unfinished, mut silent_since) = (assignment.count(), None);
        while unfinished > 0 {
            let (partition, next) = match self.committed.poll(POLL) {
                Some(Ok(mut message)) if message.topic() == topic.name => {
                    let end = ends.get(message.partition() as usize).copied().flatten();
                    if end.is_some_and(|end| message.offset() < end) {
                        visit(&mut message)?;
                    }
                    (message.partition(), message.offset() + 1)
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => (partition, i64::MAX),
                Some(Err(
                    error @ (KafkaError::MessageConsumptionFatal(_)
                    | KafkaError::MessageConsumption(
                        RDKafkaErrorCode::TopicAuthorizationFailed
                        | RDKafkaErrorCode::BadCompression
                        | RDKafkaErrorCode::NotImplemented,
                    )),
                )) => return Err(failed(error)),
                _ if silent_since.get_or_insert_with(Instant::now).elapsed() > TIMEOUT => {
                    return Err(unreadable(&topic.name, &format!("nothing came for {TIMEOUT:?}")));
                }
                _ => continue,
            };
            silent_since = None;
            let finished = ends.get_mut(partition as usize).and_then(|end| end.take_if(|end| next >= *end));
            unfinished -= usize::from(finished.is_some());
        }
        self.committed.unassign().map_err(failed)?;
        Ok(truncated)
    }

    /// The partition's first offset and its end, once every transaction before that end is decided.
    fn stable_bounds(&self, topic: &str, partition: i32) -> Result<(i64, i64)> {
        let bounds = |consumer: &BaseConsumer<Context>| {
            consumer.poll(Duration::ZERO);
            consumer.fetch_watermarks(topic, partition, TIMEOUT).map_err(|error| unreadable(topic, &error))
        };
        let (asked, (low, end)) = (Instant::now(), bounds(&self.uncommitted)?);
        while bounds(&self.committed)?.1 < end {
            if asked.elapsed() > STALL {
                return Err(unreadable(
                    topic,
                    &format!("a transaction has been open in partition {partition} for {STALL:?}"),
                ));
            }
            std::thread::sleep(POLL);
        }
        Ok((low, end))
    }

    fn offset_at(&self, topic: &str, partition: i32, time: i64, end: i64) -> Result<i64, KafkaError> {
        let mut wanted = TopicPartitionList::new();
        wanted.add_partition_offset(topic, partition, Offset::Offset(time))?;
        let found = self.uncommitted.offsets_for_times(wanted, TIMEOUT)?;
        let Some(found) = found.elements().pop() else { return Ok(0) };
        found.error()?;
        Ok(if let Offset::Offset(offset) = found.offset() { offset } else { end })
    }

    fn count_partitions(&self, topic: &str) -> Result<i32> {
        let metadata = self
            .uncommitted
            .fetch_metadata(Some(topic), TIMEOUT)
            .map_err(|error| unreadable(topic, &error))?;
        match metadata.topics().first().map_or(0, |topic| topic.partitions().len()) {
            0 => Err(unreadable(topic, &"it is hidden from this Kafka user")),
            partitions => Ok(partitions as i32),
        }
    }
}

fn unreadable(topic: &str, reason: &dyn std::fmt::Display) -> Error {
    Error::Failed(format!("cannot read topic {topic}, which takes Describe and Read on it: {reason}"))
}
