//! librdkafka as a publisher's transport, and what each of its errors means.

use std::sync::Arc;
use std::time::Duration;

use outboxd_base::Tokio;
use outboxd_publisher::{
    Blame, Error, Failure, Limits, Outgoing, Report, TopicFacts, Transport, Unavailable,
};
use rdkafka::error::RDKafkaErrorCode::{self, *};
use rdkafka::producer::{Producer as _, PurgeConfig};

use crate::Producer;
use crate::native::TopicHandle;

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the connection that creates topics is kept.
const CREATOR_LIFETIME: Duration = Duration::from_secs(10);

impl Transport for Producer {
    type Runtime = Tokio;
    type Topic = TopicHandle;

    #[inline]
    fn limits(&self) -> Limits {
        self.limits
    }

    fn open(&self, topic: &str) -> Result<TopicHandle, String> {
        TopicHandle::new(&self.client, topic).map_err(|code| code.to_string())
    }

    #[inline]
    fn produce(topic: &TopicHandle, record: Outgoing<'_>, slot: usize) -> Result<(), String> {
        topic.produce(record, slot).map_err(|code| code.to_string())
    }

    fn flush(&self) {
        // A full channel means that a request is already waiting.
        let _ = self.flusher.try_send(());
    }

    fn purge(&self, in_flight: bool) {
        let queued = PurgeConfig::default().queue().non_blocking();
        self.client.purge(if in_flight { queued.inflight() } else { queued });
    }

    fn is_idle(&self) -> bool {
        self.client.in_flight_count() == 0
    }

    fn take_reports(&self, into: &mut Vec<Report>) {
        let report = |(slot, outcome): (_, Result<_, _>)| Report {
            slot,
            outcome: outcome.map_err(|code| self.failure(code)),
        };
        into.extend(self.context().reports.lock().drain(..).map(report));
    }

    async fn reported(&self) {
        self.context().reported.notified().await;
    }

    fn trouble(&self) -> Option<String> {
        self.context().trouble().map(|trouble| trouble.reason)
    }

    async fn describe(&self, topic: &str) -> Result<Result<TopicFacts, Unavailable>, Error> {
        self.call(topic, Self::describe_blocking).await
    }

    async fn request_creation(&self, topic: &str) -> Result<bool, Error> {
        let Some(cluster) = self.cluster.creating_topics() else { return Ok(false) };
        self.call(topic, move |this, topic| {
            let mut shared = this.creator.lock();
            let creator = match shared.upgrade() {
                Some(creator) => creator,
                None => {
                    let creator = Arc::new(Self::connect_blocking(&cluster, None)?);
                    let kept = creator.clone();
                    std::thread::spawn(move || {
                        std::thread::sleep(CREATOR_LIFETIME);
                        drop(kept);
                    });
                    *shared = Arc::downgrade(&creator);
                    creator
                }
            };
            creator.metadata(Some(topic)).map(|_| true)
        })
        .await
    }

    async fn topic_names(&self) -> Result<Vec<String>, Error> {
        self.call("", |this, _| {
            let names: Vec<_> = this.metadata(None)?.topics().iter().map(|it| it.name().to_owned()).collect();
            Ok(names.into_iter().filter(|name| !name.starts_with("__")).collect())
        })
        .await
    }

    async fn leader_answers(&self, topic: &str, partition: i32) -> bool {
        self.call(topic, move |this, topic| {
            this.client.client().fetch_watermarks(topic, partition, PROBE_TIMEOUT).is_ok()
        })
        .await
    }
}

impl Producer {
    #[cold]
    fn failure(&self, code: RDKafkaErrorCode) -> Box<Failure> {
        let (cause, reason) = match code {
            Inconsistent => {
                (code, "it was reported as delivered without an offset, which proves nothing".to_owned())
            }
            PurgeQueue | PurgeInflight => {
                self.client.client().fatal_error().unwrap_or((code, code.to_string()))
            }
            _ => (code, code.to_string()),
        };
        let blame = match cause {
            MessageSizeTooLarge
            | MessageBatchTooLarge
            | InvalidRecord
            | InvalidDifferentRecord
            | InvalidTimestamp => {
                if cause == code {
                    Blame::Batch
                } else {
                    Blame::Topic
                }
            }
            // A topic that has been created again expects sequence numbers to start from zero.
            UnknownTopic
            | UnknownPartition
            | UnknownTopicOrPartition
            | OutOfOrderSequenceNumber
            | GaplessGuarantee => Blame::Topic,
            _ => Blame::Other,
        };
        Box::new(Failure { blame, reason })
    }
}
