//! Reading topics from their start.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::metadata::MetadataPartition;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::Kafka;
use crate::PATIENCE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Isolation {
    ReadCommitted,
    ReadUncommitted,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Record {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    /// Milliseconds since 1970.
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Record {
    /// The first header of that name, unless it is absent or null.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name)?.1.as_deref().map(text)
    }

    pub fn id(&self) -> &str {
        self.header("id").expect("the record has no id header")
    }

    pub fn key_text(&self) -> &str {
        text(self.key.as_ref().expect("the key is null"))
    }

    pub fn value_text(&self) -> &str {
        text(self.value.as_ref().expect("the value is null"))
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(self.value_text()).expect("the value is not JSON")
    }
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).expect("not UTF-8")
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |bytes: &Option<Vec<u8>>| {
            bytes.as_ref().map_or("null".into(), |bytes| format!("`{:.300}`", String::from_utf8_lossy(bytes)))
        };
        write!(
            f,
            "{}/{}@{} {} {}",
            self.topic,
            self.partition,
            self.offset,
            show(&self.key),
            show(&self.value)
        )?;
        self.headers.iter().try_for_each(|(name, value)| write!(f, " {name}={}", show(value)))
    }
}

impl From<&BorrowedMessage<'_>> for Record {
    fn from(message: &BorrowedMessage<'_>) -> Self {
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        Self {
            topic: message.topic().to_owned(),
            partition: message.partition(),
            offset: message.offset(),
            timestamp: message.timestamp().to_millis().unwrap_or(-1),
            key: message.key().map(Vec::from),
            value: message.payload().map(Vec::from),
            headers: headers.map(|header| (header.key.to_owned(), header.value.map(Vec::from))).collect(),
        }
    }
}

/// Reads each record once, over any number of calls. A topic that does not exist yet is empty.
pub struct Reader {
    kafka: Kafka,
    consumer: BaseConsumer,
    /// Where to go on, for each topic and partition.
    positions: HashMap<String, Vec<Offset>>,
}

impl Kafka {
    pub fn reader(&self, isolation: Isolation) -> Reader {
        let level = match isolation {
            Isolation::ReadCommitted => "read_committed",
            Isolation::ReadUncommitted => "read_uncommitted",
        };
        let mut config = self.client_config();
        config
            .set("isolation.level", level)
            .set("group.id", "outboxd-tests")
            .set("enable.auto.commit", "false")
            .set("auto.offset.reset", "earliest")
            .set("enable.partition.eof", "true")
            .set("fetch.wait.max.ms", "50")
            .set("fetch.queue.backoff.ms", "10")
            .set("fetch.error.backoff.ms", "50")
            .set("receive.message.max.bytes", "300000000");
        Reader { kafka: self.clone(), consumer: config.create().unwrap(), positions: HashMap::new() }
    }

    /// The topic's committed records as of now, by partition and offset.
    #[track_caller]
    pub fn read(&self, topic: &str) -> Vec<Record> {
        self.reader(Isolation::ReadCommitted).read(&[topic])
    }

    /// The topic's committed records, by partition and offset, once there are at least `count`.
    #[track_caller]
    pub fn wait_for(&self, topic: &str, count: usize) -> Vec<Record> {
        self.reader(Isolation::ReadCommitted).wait_for(&[topic], count)
    }
}

impl Reader {
    /// The records that are new since the last call, by topic, partition and offset.
    #[track_caller]
    pub fn read(&mut self, topics: &[impl AsRef<str>]) -> Vec<Record> {
        self.wait_for(topics, 0)
    }

    /// Like `read`, once at least `count` are new.
    #[track_caller]
    pub fn wait_for(&mut self, topics: &[impl AsRef<str>], count: usize) -> Vec<Record> {
        let (start, mut records) = (Instant::now(), Vec::new());
        loop {
            self.to_end(topics, |message| records.push(Record::from(message)));
            if records.len() >= count {
                records.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
                return records;
            }
            let sample = &records[..records.len().min(20)];
            assert!(
                start.elapsed() < PATIENCE,
                "only {} of {count} records came: {sample:#?}",
                records.len()
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Visits the new records up to the end of every partition, without keeping them.
    #[track_caller]
    pub fn to_end(&mut self, topics: &[impl AsRef<str>], mut visit: impl FnMut(&BorrowedMessage<'_>)) {
        // An end-of-partition event names no topic, so each topic is read by itself.
        for topic in topics {
            let mut ended = vec![false; self.assign(&[topic])];
            let (mut progress, mut last_error) = (Instant::now(), None);
            while ended.contains(&false) {
                match self.poll(&mut visit) {
                    Some(Ok(())) => progress = Instant::now(),
                    Some(Err(KafkaError::PartitionEOF(partition))) => {
                        ended.get_mut(partition as usize).into_iter().for_each(|ended| *ended = true);
                    }
                    Some(Err(error)) => last_error = Some(error),
                    None => {}
                }
                assert!(progress.elapsed() < PATIENCE, "cannot read {}: {last_error:?}", topic.as_ref());
            }
            self.unassign();
        }
    }

    /// Visits records as they arrive, for as long as `more` says. The topics must exist.
    pub fn follow(
        &mut self,
        topics: &[impl AsRef<str>],
        mut more: impl FnMut() -> bool,
        mut visit: impl FnMut(&BorrowedMessage<'_>),
    ) {
        self.assign(topics);
        while more() {
            self.poll(&mut visit);
        }
        self.unassign();
    }

    fn poll(&self, visit: &mut impl FnMut(&BorrowedMessage<'_>)) -> Option<Result<(), KafkaError>> {
        Some(self.consumer.poll(Duration::from_millis(100))?.map(|message| visit(&message)))
    }

    /// Returns the number of partitions.
    fn assign(&mut self, topics: &[impl AsRef<str>]) -> usize {
        let mut list = TopicPartitionList::new();
        for topic in topics.iter().map(AsRef::as_ref) {
            let positions = self.positions.entry(topic.to_owned()).or_default();
            let known = positions.len();
            positions.resize(self.kafka.partitions(topic, MetadataPartition::id).len(), Offset::Beginning);
            for (partition, &offset) in (0..).zip(positions.iter()) {
                list.add_partition_offset(topic, partition, offset).unwrap();
            }
            if positions.len() > known {
                // Left to itself, the consumer takes up to a second to look for the leaders.
                let _ = self.consumer.fetch_metadata(Some(topic), Duration::from_secs(5));
            }
        }
        self.consumer.assign(&list).unwrap();
        list.count()
    }

    fn unassign(&mut self) {
        for entry in self.consumer.position().unwrap().elements() {
            if let offset @ Offset::Offset(_) = entry.offset() {
                self.positions.get_mut(entry.topic()).unwrap()[entry.partition() as usize] = offset;
            }
        }
        self.consumer.unassign().unwrap();
    }
}
