//! Topics, their settings and their leaders.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::BufMut;
use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::metadata::{Metadata, MetadataPartition};
use rdkafka::producer::{FutureProducer, FutureRecord};

use super::{Kafka, Record};
use crate::net::LOOPBACK;
use crate::{PATIENCE, block_on, eventually};

const ATTEMPT: Duration = Duration::from_secs(5);

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE))
}

impl Kafka {
    pub fn admin(&self) -> &AdminClient<DefaultClientContext> {
        self.0
            .admin
            .get_or_init(|| self.client_config().set("allow.auto.create.topics", "false").create().unwrap())
    }

    pub(super) fn metadata(&self) -> Metadata {
        eventually("Kafka's metadata", || self.admin().inner().fetch_metadata(None, ATTEMPT).ok())
    }

    /// Every topic of the cluster.
    pub fn topics(&self) -> Vec<String> {
        self.metadata().topics().iter().map(|topic| topic.name().to_owned()).collect()
    }

    pub(super) fn partitions<T>(&self, topic: &str, describe: impl Fn(&MetadataPartition) -> T) -> Vec<T> {
        let fetch = || self.admin().inner().fetch_metadata(Some(topic), ATTEMPT).ok();
        let metadata = eventually("Kafka's metadata", fetch);
        let mut partitions: Vec<_> = metadata.topics().iter().flat_map(|topic| topic.partitions()).collect();
        partitions.sort_by_key(|partition| partition.id());
        partitions.into_iter().map(describe).collect()
    }

    /// The broker that leads each partition; empty if there is no such topic.
    pub fn leaders(&self, topic: &str) -> Vec<i32> {
        self.partitions(topic, MetadataPartition::leader)
    }

    /// The offset after each partition's last record, committed or not.
    pub fn end_offsets(&self, topic: &str) -> Vec<i64> {
        let end = |id| Some(self.admin().inner().fetch_watermarks(topic, id, ATTEMPT).ok()?.1);
        // Each attempt asks for the leaders again, since the client would keep a new topic's first answer.
        eventually("the end offsets", || {
            self.partitions(topic, |it| end(it.id())).into_iter().collect::<Option<_>>()
        })
    }

    /// How many records the topic has taken, committed or not. Far quicker than reading them.
    pub fn written(&self, topic: &str) -> u64 {
        self.end_offsets(topic).iter().sum::<i64>() as u64
    }

    #[track_caller]
    pub fn create_topic(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        self.create_topics(&[topic], partitions, settings);
    }

    #[track_caller]
    pub fn create_topics(&self, topics: &[impl AsRef<str>], partitions: i32, settings: &[(&str, &str)]) {
        let describe = |name| NewTopic {
            name,
            num_partitions: partitions,
            replication: TopicReplication::Fixed(self.0.ports.len() as i32),
            config: settings.to_vec(),
        };
        let new: Vec<_> = topics.iter().map(AsRef::as_ref).map(describe).collect();
        for created in block_on(self.admin().create_topics(&new, &options())).unwrap() {
            let topic = created.unwrap();
            eventually("the new topic to serve", || self.end_offsets(&topic).len() == partitions as usize);
        }
    }

    /// `replicas` has the brokers of each partition, its leader first.
    #[track_caller]
    pub fn create_topic_on(&self, topic: &str, replicas: &[&[i32]], settings: &[(&str, &str)]) {
        let (num_partitions, replication) = (replicas.len() as i32, TopicReplication::Variable(replicas));
        let new = NewTopic { name: topic, num_partitions, replication, config: settings.to_vec() };
        block_on(self.admin().create_topics([&new], &options())).unwrap().remove(0).unwrap();
        eventually("the new topic to serve", || self.end_offsets(topic).len() == replicas.len());
    }

    /// Replaces the topic's settings: those not named return to their defaults.
    #[track_caller]
    pub fn alter_topic(&self, topic: &str, settings: &[(&str, &str)]) {
        let entries = settings.iter().copied().collect();
        let change = AlterConfig { specifier: ResourceSpecifier::Topic(topic), entries };
        block_on(self.admin().alter_configs([&change], &options())).unwrap().remove(0).unwrap();
        for (name, value) in settings {
            eventually("the topic's new setting", || {
                self.topic_setting(topic, name).as_deref() == Some(value)
            });
        }
    }

    pub fn topic_setting(&self, topic: &str, name: &str) -> Option<String> {
        let described =
            block_on(self.admin().describe_configs([&ResourceSpecifier::Topic(topic)], &options()));
        described.unwrap().remove(0).ok()?.get(name)?.value.clone()
    }

    /// Freeze any relay that writes to it first, or the broker may create it again before it is seen gone.
    #[track_caller]
    pub fn delete_topic(&self, topic: &str) {
        self.ask_to_delete_topic(topic);
        eventually("the topic to go", || self.leaders(topic).is_empty());
    }

    /// Does not wait to see it gone.
    #[track_caller]
    pub fn ask_to_delete_topic(&self, topic: &str) {
        block_on(self.admin().delete_topics(&[topic], &options())).unwrap().remove(0).unwrap();
    }

    pub fn delete_topics_containing(&self, text: &str) {
        let topics = self.topics();
        let ours: Vec<_> = topics.iter().map(String::as_str).filter(|topic| topic.contains(text)).collect();
        if !ours.is_empty() {
            block_on(self.admin().delete_topics(&ours, &options())).unwrap();
        }
    }

    /// Writes records, in order, to the topic and partition that each names.
    #[track_caller]
    pub fn produce(&self, records: &[Record]) {
        let mut config = self.client_config();
        config
            .set("enable.idempotence", "true")
            .set("max.in.flight", "1")
            .set("queue.buffering.max.messages", "0");
        let producer: FutureProducer = config.create().unwrap();
        let send = |record: &Record| {
            let headers = record.headers.iter().fold(OwnedHeaders::new(), |all, (key, value)| {
                all.insert(Header { key, value: value.as_ref() })
            });
            let mut message = FutureRecord::to(&record.topic).partition(record.partition).headers(headers);
            (message.key, message.payload) = (record.key.as_ref(), record.value.as_ref());
            producer.send_result(message).map_err(|(error, _)| error).unwrap()
        };
        for delivery in records.iter().map(send).collect::<Vec<_>>() {
            block_on(delivery).unwrap().unwrap();
        }
    }

    /// Waits until every replica of every partition has caught up.
    pub fn wait_until_in_sync(&self) {
        eventually("all replicas to be in sync", || {
            let metadata = self.metadata();
            let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            partitions.all(|partition| partition.isr().len() == partition.replicas().len())
        });
    }

    /// Hands each partition to the next of its replicas. All brokers must be up.
    pub fn move_leaders(&self, topic: &str) {
        let replicas = self.partitions(topic, |partition| {
            let mut replicas = partition.replicas().to_vec();
            let leader = replicas.iter().position(|&id| id == partition.leader()).unwrap_or(0);
            replicas.rotate_left(leader + 1);
            replicas
        });
        let mut broker = TcpStream::connect((LOOPBACK, self.broker(1).port("PLAINTEXT"))).unwrap();
        broker.write_all(&reassignment(topic, &replicas)).unwrap();
        broker.read_exact(&mut [0; 4]).unwrap();
        // The controller elects each partition's first replica by itself.
        let preferred: Vec<_> = replicas.iter().map(|replicas| replicas[0]).collect();
        eventually("the leaders to move", || self.leaders(topic) == preferred);
    }
}

/// An AlterPartitionReassignments request, which librdkafka lacks and Kafka's tool takes seconds to send.
/// See <https://kafka.apache.org/protocol#The_Messages_AlterPartitionReassignments>.
fn reassignment(topic: &str, replicas: &[Vec<i32>]) -> Vec<u8> {
    const NO_TAGS: u8 = 0;
    let compact_length = |length: usize| i8::try_from(length + 1).expect("a length that fits one byte");
    let mut request = Vec::new();
    request.put_i16(45); // API key
    request.put_i16(0); // version
    request.put_i32(0); // correlation id
    request.put_i16(0); // empty client id
    request.put_u8(NO_TAGS);
    request.put_i32(PATIENCE.as_millis() as i32);
    request.put_i8(compact_length(1));
    request.put_i8(compact_length(topic.len()));
    request.put_slice(topic.as_bytes());
    request.put_i8(compact_length(replicas.len()));
    for (partition, brokers) in (0..).zip(replicas) {
        request.put_i32(partition);
        request.put_i8(compact_length(brokers.len()));
        brokers.iter().for_each(|&id| request.put_i32(id));
        request.put_u8(NO_TAGS);
    }
    request.put_slice(&[NO_TAGS, NO_TAGS]);
    [&(request.len() as u32).to_be_bytes(), &request[..]].concat()
}
