//! Kafka transactions that each carry a note, the last of which can be read back after a crash.

use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, Producer as _};
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::native::{self, Client};
use crate::producer::{REQUEST_TIMEOUT, blocking};
use crate::{Cluster, Context, Error, Producer, Unavailable};

const TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(10);
const NOTE_KEY: &str = "position";
/// No record of the publisher's has this slot, so it ignores the note's report. A failed note fails the commit.
const NOTE_SLOT: usize = usize::MAX;

/// A transaction is always open, and costs nothing until a record is sent in it.
pub struct Transactions {
    producer: Producer,
    topic: String,
}

impl Transactions {
    /// Fences every earlier holder of the producer's transactional id, ends its open transaction,
    /// and returns the last committed note from `topic`, which is created if need be.
    pub async fn begin(
        cluster: &Cluster,
        producer: &Producer,
        topic: &str,
    ) -> Result<(Self, Option<Vec<u8>>), Error> {
        let (cluster, this) = (cluster.clone(), Self { producer: producer.clone(), topic: topic.to_owned() });
        blocking(move || {
            this.producer.client.init_transactions(TIMEOUT).map_err(failed)?;
            let note = if this.create_topic()? { None } else { this.last_note(&cluster)? };
            this.producer.client.begin_transaction().map_err(failed)?;
            Ok((this, note))
        })
        .await
    }

    /// Commits what was sent together with `note`, and begins the next transaction. Every record must
    /// have been acknowledged. After an error the outcome is unknown until the next [`Self::begin`].
    pub async fn commit(&self, note: Vec<u8>) -> Result<(), Error> {
        let (client, topic) = (self.producer.client.clone(), self.topic.clone());
        blocking(move || {
            let record =
                BaseRecord::with_opaque_to(&topic, NOTE_SLOT).partition(0).key(NOTE_KEY).payload(&note);
            client.send(record).map_err(|(error, _)| failed(error))?;
            commit(&client).and_then(|()| client.begin_transaction()).map_err(failed)
        })
        .await
    }

    /// Returns whether the topic had to be made.
    fn create_topic(&self) -> Result<bool, Error> {
        use RDKafkaErrorCode::{TopicAlreadyExists, TopicAuthorizationFailed};
        let topic = &self.topic;
        // Before describing it, which could have the broker create it without compaction.
        let created = match native::create_compacted_topic(&self.producer.client, topic, REQUEST_TIMEOUT) {
            Ok(()) => true,
            Err(TopicAlreadyExists | TopicAuthorizationFailed) => false,
            Err(code) => return Err(Error::Transaction(format!("cannot create topic {topic}: {code}"))),
        };
        let started = Instant::now();
        loop {
            match self.producer.describe_blocking(topic)? {
                Ok(_) => return Ok(created),
                Err(Unavailable::Missing) if started.elapsed() < REQUEST_TIMEOUT => std::thread::sleep(POLL),
                Err(why) => {
                    return Err(Error::Config(format!(
                        "exactly-once delivery keeps its position in a compacted topic, and {topic} {why}"
                    )));
                }
            }
        }
    }

    /// Reads backwards in growing steps, since the topic holds a note for each transaction until it is compacted.
    fn last_note(&self, cluster: &Cluster) -> Result<Option<Vec<u8>>, Error> {
        // Only we write to this topic and our last transaction has ended, but its marker may still be on its way.
        // So the end comes from a reader that open transactions do not hold back.
        let (first, end) = {
            let reader = cluster.consumer(&[("isolation.level", "read_uncommitted")])?;
            reader.poll(Duration::ZERO);
            reader.fetch_watermarks(&self.topic, 0, TIMEOUT).map_err(failed)?
        };
        let reader = cluster.consumer(&[("isolation.level", "read_committed")])?;
        let (mut from, mut step) = (end, 16);
        while from > first {
            (from, step) = (first.max(end - step), step * 16);
            if let Some(note) = self.read(&reader, from, end)? {
                return Ok(Some(note));
            }
        }
        Ok(None)
    }

    fn read(&self, reader: &BaseConsumer<Context>, from: i64, end: i64) -> Result<Option<Vec<u8>>, Error> {
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_offset(&self.topic, 0, Offset::Offset(from)).map_err(failed)?;
        reader.assign(&partitions).map_err(failed)?;
        let (started, mut note) = (Instant::now(), None);
        while started.elapsed() < TIMEOUT {
            match reader.poll(POLL) {
                Some(Ok(message)) => note = message.payload().map(<[u8]>::to_vec),
                Some(Err(
                    error @ KafkaError::MessageConsumption(RDKafkaErrorCode::TopicAuthorizationFailed),
                )) => {
                    return Err(failed(error));
                }
                _ => {}
            }
            let position = reader.position().map_err(failed)?;
            if position.elements().iter().any(|at| matches!(at.offset(), Offset::Offset(next) if next >= end))
            {
                return Ok(note);
            }
        }
        Err(Error::Transaction(format!("could not read topic {} to its end", self.topic)))
    }
}

fn commit(client: &Client) -> Result<(), KafkaError> {
    // The crate's own flush, inside the commit, would sleep 100 ms if it found the note in flight.
    native::flush(client, TIMEOUT);
    client.commit_transaction(TIMEOUT)
}

fn failed(error: KafkaError) -> Error {
    use RDKafkaErrorCode::{TopicAuthorizationFailed, TransactionalIdAuthorizationFailed};
    match error.rdkafka_error_code() {
        Some(TransactionalIdAuthorizationFailed | TopicAuthorizationFailed) => Error::Config(format!(
            "exactly-once delivery needs Write on the transactional ids, and Create, Read and Write on the topics, \
             that begin with \"outboxd.\": {error}"
        )),
        _ => Error::Transaction(error.to_string()),
    }
}
