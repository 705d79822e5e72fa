//! What a publisher needs of a Kafka client.

use std::time::Duration;

use outboxd_base::Runtime;

use crate::{Error, TopicFacts, Unavailable};

/// An idempotent producer that retries for ever and keeps each partition's records in order. Clones share it.
pub trait Transport: Clone + Send + Sync + 'static {
    type Runtime: Runtime;
    type Topic;

    fn limits(&self) -> Limits;
    fn open(&self, topic: &str) -> Result<Self::Topic, String>;
    /// Queues a copy of the record. `slot` comes back in its [`Report`].
    fn produce(topic: &Self::Topic, record: Outgoing<'_>, slot: usize) -> Result<(), String>;
    /// Sends what is queued without waiting for fuller batches.
    fn flush(&self);
    /// Fails the queued records, and with `in_flight` also those whose requests are under way.
    fn purge(&self, in_flight: bool);
    /// Whether every record has its report.
    fn is_idle(&self) -> bool;
    fn take_reports(&self, into: &mut Vec<Report>);
    /// Waits until there may be reports. Cancel safe.
    fn reported(&self) -> impl Future<Output = ()>;
    /// The last error of a connection.
    fn trouble(&self) -> Option<String>;

    /// Asking never creates the topic.
    fn describe(
        &self,
        topic: &str,
    ) -> impl Future<Output = Result<Result<TopicFacts, Unavailable>, Error>> + Send;
    /// Has the broker create the topic, if it creates any on demand. `false` if the configuration forbids asking.
    fn request_creation(&self, topic: &str) -> impl Future<Output = Result<bool, Error>> + Send;
    /// The topics that this user can see, without Kafka's own.
    fn topic_names(&self) -> impl Future<Output = Result<Vec<String>, Error>>;
    /// Whether the partition's leader answers a question that only it can answer.
    fn leader_answers(&self, topic: &str, partition: i32) -> impl Future<Output = bool> + Send;
}

/// A producer with a transactional id. A transaction is always open, and costs nothing until a record is sent
/// in it. Each may carry a note, the last of which can be read back after a crash.
pub trait Transactional: Transport {
    /// Fences every earlier holder of the id, and waits at most `patience` for its open transaction to end.
    fn begin(&self, patience: Duration) -> impl Future<Output = Result<(), Error>>;
    /// The last committed note in `topic`, which is created if need be.
    fn last_note(&self, topic: &str) -> impl Future<Output = Result<Option<Vec<u8>>, Error>>;
    /// Commits what was sent, with a topic's note if there is one, and begins the next transaction. Every record
    /// must have been acknowledged. After an error the outcome is unknown until the next [`Self::begin`].
    fn commit(&self, note: Option<(String, Vec<u8>)>) -> impl Future<Output = Result<(), Error>>;
}

/// The client's own limits, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub batch: usize,
    pub record: usize,
}

pub struct Outgoing<'a> {
    pub partition: i32,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [(&'a str, Option<&'a [u8]>)],
    pub timestamp: Option<i64>,
}

pub struct Report {
    pub slot: usize,
    /// `Ok` only if the broker has written the record.
    pub outcome: Result<(), Box<Failure>>,
}

pub struct Failure {
    pub blame: Blame,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blame {
    /// The broker refused the record's batch for what one of its records holds.
    Batch,
    /// The topic has gone, or refused another batch, so another process would fail too.
    Topic,
    Other,
}
