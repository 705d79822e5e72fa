//! One connected librdkafka producer, and the questions that can be asked through it.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use outboxd_config::Kafka;
use outboxd_publisher::{Error, Limits, Replicas, TopicFacts, Unavailable};
use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::metadata::Metadata;
use rdkafka::producer::Producer as _;

use crate::cluster::creation_error;
use crate::native::{self, Client, REQUEST_TIMEOUT};
use crate::{Cluster, Context};

const FLUSH_TIMEOUT: Duration = Duration::from_millis(20);
const LOGIN_POLL: Duration = Duration::from_millis(250);

/// A connection to the cluster. Clones share it.
#[derive(Clone)]
pub struct Producer {
    pub(crate) client: Arc<Client>,
    pub(crate) limits: Limits,
    /// Asks a thread of the producer's to flush, since that call blocks.
    pub(crate) flusher: SyncSender<()>,
    /// A connection on which asking about a topic creates it. The producer's own must not be one, or its
    /// routine requests would bring back a deleted topic with the broker's default settings.
    pub(crate) creator: Arc<Mutex<Weak<Self>>>,
    pub(crate) cluster: Arc<Cluster>,
}

impl Producer {
    /// Returns once a broker has accepted the login. A transactional id fences nobody until
    /// its first transaction begins.
    pub async fn connect(cluster: &Cluster, transactional_id: Option<&str>) -> Result<Self, Error> {
        let (cluster, id) = (cluster.clone(), transactional_id.map(str::to_owned));
        blocking(move || Self::connect_blocking(&cluster, id.as_deref())).await
    }

    /// A connection for asking questions.
    pub async fn inspect(kafka: &Kafka) -> Result<Self, Error> {
        Self::connect(&Cluster::new(kafka)?, None).await
    }

    pub(crate) fn connect_blocking(cluster: &Cluster, transactional_id: Option<&str>) -> Result<Self, Error> {
        let config = cluster.producer_config(transactional_id)?;
        let native = config.create_native_config().map_err(creation_error)?;
        let number = |name| native.get(name).ok().and_then(|value| value.parse().ok()).unwrap_or(usize::MAX);
        let client = Arc::new(config.create_with_context(cluster.context()).map_err(creation_error)?);
        let ((flusher, requests), flushed) = (sync_channel(1), Arc::clone(&client));
        // It ends with the last clone, and usually takes the slow destruction of the client with it.
        std::thread::spawn(move || requests.iter().for_each(|()| native::flush(&flushed, FLUSH_TIMEOUT)));
        let limits = Limits { batch: number("batch.size"), record: number("message.max.bytes") };
        let producer =
            Self { client, limits, flusher, creator: Arc::default(), cluster: Arc::new(cluster.clone()) };
        producer.await_login().map(|()| producer)
    }

    /// Whether the cluster creates topics on demand; `None` if it does not tell this user.
    pub async fn broker_creates_topics(&self) -> Option<bool> {
        self.call("", |this, _| {
            let broker = this.metadata(None).ok()?.brokers().first()?.id();
            let settings = native::settings(&this.client, broker, None).ok()?;
            settings.get("auto.create.topics.enable")?.parse().ok()
        })
        .await
    }

    /// Succeeds also if there is no such topic.
    pub async fn delete_topic(&self, topic: &str) -> Result<(), Error> {
        self.call(topic, |this, topic| match native::delete_topic(&this.client, topic) {
            Ok(()) | Err(RDKafkaErrorCode::UnknownTopicOrPartition) => Ok(()),
            Err(code @ RDKafkaErrorCode::OperationTimedOut) => Err(this.unreachable(&code)),
            Err(code) => Err(Error::Config(format!("Kafka refused: {code}"))),
        })
        .await
    }

    /// Runs a request about `topic` off the async thread.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        topic: &str,
        request: impl FnOnce(&Self, &str) -> T + Send + 'static,
    ) -> impl Future<Output = T> + Send {
        let (this, topic) = (self.clone(), topic.to_owned());
        blocking(move || request(&this, &topic))
    }

    pub(crate) fn context(&self) -> &Context {
        self.client.context()
    }

    pub(crate) fn describe_blocking(&self, topic: &str) -> Result<Result<TopicFacts, Unavailable>, Error> {
        let metadata = self.metadata(Some(topic))?;
        let Some(described) = metadata.topics().first() else { return Ok(Err(Unavailable::Missing)) };
        match described.error().map(RDKafkaErrorCode::from) {
            Some(RDKafkaErrorCode::TopicAuthorizationFailed) => return Ok(Err(Unavailable::Forbidden)),
            Some(RDKafkaErrorCode::InvalidTopic) => return Ok(Err(Unavailable::Invalid)),
            _ => {}
        }
        let mut partitions: Vec<_> = described.partitions().iter().collect();
        partitions.sort_by_key(|partition| partition.id());
        let layout: Vec<_> = partitions
            .iter()
            .map(|it| Replicas {
                leader: it.leader(),
                in_sync: it.isr().len(),
                assigned: it.replicas().len(),
            })
            .collect();
        if layout.is_empty() {
            return Ok(Err(Unavailable::Missing));
        }
        // The broker that has just answered is up and knows the topic, which another may not yet.
        let leaders = layout.iter().map(|replicas| replicas.leader);
        let broker =
            std::iter::once(metadata.orig_broker_id()).chain(leaders).find(|id| *id >= 0).unwrap_or(-1);
        let description = self.optional(native::describe_topic(&self.client, broker, topic))?;
        let (id, may_write) = description.map_or((None, true), |it| (it.id, it.may_write));
        if !may_write {
            return Ok(Err(Unavailable::Forbidden));
        }
        let settings = self.optional(native::settings(&self.client, broker, Some(topic)))?;
        Ok(Ok(TopicFacts::new(id, layout, &settings.unwrap_or_default())))
    }

    /// Some Kafka-compatible brokers lack the admin requests, which only spare us a refusal.
    fn optional<T>(&self, outcome: Result<T, RDKafkaErrorCode>) -> Result<Option<T>, Error> {
        match outcome {
            Err(code @ RDKafkaErrorCode::OperationTimedOut) => Err(self.unreachable(&code)),
            outcome => Ok(outcome.ok()),
        }
    }

    pub(crate) fn metadata(&self, topic: Option<&str>) -> Result<Metadata, Error> {
        self.client.client().fetch_metadata(topic, REQUEST_TIMEOUT).map_err(|error| self.unreachable(&error))
    }

    fn await_login(&self) -> Result<(), Error> {
        let started = Instant::now();
        while self.client.client().fetch_cluster_id(LOGIN_POLL).is_none() {
            if started.elapsed() > REQUEST_TIMEOUT
                || self.context().trouble().is_some_and(|trouble| trouble.refused)
            {
                return Err(self.unreachable(&KafkaError::Global(RDKafkaErrorCode::OperationTimedOut)));
            }
        }
        Ok(())
    }

    /// A request only ever times out. The connection's last error says why.
    pub(crate) fn unreachable(&self, error: &dyn std::fmt::Display) -> Error {
        match self.context().trouble() {
            Some(trouble) if trouble.refused => Error::Config(format!(
                "cannot log in to Kafka: {}; check the credentials and certificates in [kafka]",
                trouble.reason
            )),
            trouble => Error::Unreachable {
                brokers: self.cluster.brokers().to_owned(),
                reason: trouble.map_or_else(|| error.to_string(), |trouble| trouble.reason),
            },
        }
    }
}

/// Runs a librdkafka call off the async thread.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(call)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
