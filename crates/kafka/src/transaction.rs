//! Kafka transactions, and the compacted topic that holds their notes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use outboxd_publisher::{Error, Transactional, Unavailable};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, Producer as _};
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::context::Written;
use crate::native::REQUEST_TIMEOUT;
use crate::{Context, Producer, native};

const TIMEOUT: Duration = Duration::from_secs(20);
/// Longer than Kafka takes to replace a broker that has died.
const MARKER_TIMEOUT: Duration = Duration::from_secs(12);
const POLL: Duration = Duration::from_millis(10);
const NOTE_KEY: &str = "position";
/// No record of the publisher's has this slot, so it ignores the note's report. A failed note fails the commit.
const NOTE_SLOT: usize = usize::MAX;

impl Transactional for Producer {
    async fn begin(&self, patience: Duration) -> Result<(), Error> {
        self.call("", move |this, _| {
            this.client.init_transactions(patience).map_err(|error| match error.rdkafka_error_code() {
                Some(RDKafkaErrorCode::ConcurrentTransactions) => Error::TransactionStuck,
                _ => failed(error),
            })?;
            *this.context().written.lock() = Some(Written::new());
            this.client.begin_transaction().map_err(failed)
        })
        .await
    }

    async fn last_note(&self, topic: &str) -> Result<Option<Vec<u8>>, Error> {
        self.call(topic, |producer, topic| {
            let notes = Notes { producer, topic };
            if notes.create_topic()? { Ok(None) } else { notes.last() }
        })
        .await
    }

    async fn commit(&self, note: Option<(String, Vec<u8>)>) -> Result<(), Error> {
        self.call("", move |this @ Self { client, .. }, _| {
            if let Some((topic, note)) = &note {
                let record =
                    BaseRecord::with_opaque_to(topic, NOTE_SLOT).partition(0).key(NOTE_KEY).payload(note);
                client.send(record).map_err(|(error, _)| failed(error))?;
            }
            // The crate's own flush, inside the commit, would sleep 100 ms if it found the note in flight.
            native::flush(client, TIMEOUT);
            client.commit_transaction(TIMEOUT).map_err(failed)?;
            this.await_markers()?;
            client.begin_transaction().map_err(failed)
        })
        .await
    }
}

impl Producer {
    /// Waits until each partition of the committed transaction has taken its marker, so that its records there are decided.
    ///
    /// Kafka 4.4 sends no marker to a partition that has no leader (KAFKA-20734). The records there stay undecided,
    /// and are lost if this producer's next transaction on that partition is aborted.
    fn await_markers(&self) -> Result<(), Error> {
        let written = self.context().written.lock().replace(Written::new()).unwrap_or_default();
        let mut awaited = HashMap::new();
        for (topic, partition, (first, last)) in written {
            awaited.entry((topic, partition)).or_insert((first, last)).1 = last;
        }
        let started = Instant::now();
        while let Some((topic, partition)) = awaited.keys().next() {
            if started.elapsed() > MARKER_TIMEOUT {
                return Err(Error::Transaction(format!(
                    "partition {partition} of topic {topic} has not taken the commit"
                )));
            }
            std::thread::sleep(started.elapsed() / 4);
            let stable = native::ends(&self.client, awaited.keys(), true);
            // An older transaction of another producer's can stay open for minutes, and hides what became of ours.
            // There, all that can be seen is that the partition has grown, as the marker makes it.
            let hidden =
                awaited.iter().filter(|(at, (first, _))| stable.get(*at).is_some_and(|end| end < first));
            let grown = native::ends(&self.client, hidden.map(|(at, _)| at), false);
            awaited
                .retain(|at, (_, last)| grown.get(at).or(stable.get(at)).is_none_or(|end| *end <= *last + 1));
        }
        Ok(())
    }
}

/// The topic that holds the notes.
struct Notes<'a> {
    producer: &'a Producer,
    topic: &'a str,
}

impl Notes<'_> {
    /// Returns whether the topic had to be made.
    fn create_topic(&self) -> Result<bool, Error> {
        use RDKafkaErrorCode::{TopicAlreadyExists, TopicAuthorizationFailed};
        let topic = self.topic;

        let created = match native::create_compacted_topic(&self.producer.client, topic) {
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
    fn last(&self) -> Result<Option<Vec<u8>>, Error> {
        let cluster = &self.producer.cluster;
        // Only we write to this topic and our last transaction has ended, but its marker may still be on its way.
        // So the end comes from a reader that open transactions do not hold back.
        let (first, end) = {
            let reader = cluster.consumer(&[("isolation.level", "read_uncommitted")])?;
            reader.poll(Duration::ZERO);
            reader.fetch_watermarks(self.topic, 0, TIMEOUT).map_err(failed)?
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
        partitions.add_partition_offset(self.topic, 0, Offset::Offset(from)).map_err(failed)?;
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

fn failed(error: KafkaError) -> Error {
    use RDKafkaErrorCode::{TopicAuthorizationFailed, TransactionalIdAuthorizationFailed};
    match error.rdkafka_error_code() {
        Some(TransactionalIdAuthorizationFailed | TopicAuthorizationFailed) => Error::Config(format!(
            "this Kafka user needs Write on the transactional ids that begin with \"outboxd.\" and, for exactly-once \
             delivery, Create, Read and Write on such topics: {error}"
        )),
        _ => Error::Transaction(error.to_string()),
    }
}
