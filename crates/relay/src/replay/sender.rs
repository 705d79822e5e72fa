//! Sends marked records through a publisher of its own, and knows the acknowledged prefix.
//!
//! It has no transactional id, so it fences nobody, whatever the relay's delivery mode.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use outboxd_checkpoint::{Ledger, Progress};
use outboxd_publisher::{Cluster, Precautions, Producer, Publisher, Rejection, Unavailable};
use outboxd_router::Record;
use tokio::time::{Instant, sleep_until, timeout};

use crate::pipeline::MAX_ENTRIES;
use crate::{Deployment, Error, Result};

/// Marks a record that was sent again. Its value is `replay` or `repair`.
const HEADER: &str = "outboxd-replay";

/// A replay cannot park, so it waits at least this long for a topic, however short `parking.topic_grace` is.
const SHORTEST_GRACE: Duration = Duration::from_secs(10);
/// How long the oldest record may go unacknowledged. librdkafka itself would retry it for ever.
const STALL: Duration = Duration::from_secs(30);
const LAST_CHANCE: Duration = Duration::from_secs(3);
/// How far a limited rate may make up for lost time.
const BURST: Duration = Duration::from_millis(20);

/// `T` says how far the source has got with a record.
pub(crate) struct Sender<T> {
    publisher: Publisher,
    ledger: Ledger<T>,
    mark: &'static str,
    topic_grace: Duration,
    /// The time for one record, and when the next is due.
    pace: Option<(Duration, Instant)>,
    failed: bool,
    /// The last record that was acknowledged with all before it.
    pub(super) safe: Option<T>,
}

impl<T> Sender<T> {
    pub(crate) async fn connect(
        deployment: &Deployment,
        mark: &'static str,
        precautions: Precautions,
    ) -> Result<Self> {
        let producer = Producer::connect(&Cluster::new(&deployment.config.kafka)?, None).await?;
        let mut publisher = Publisher::new(producer, precautions);
        crate::topics::protect(deployment, &mut publisher).await?;
        Ok(Self {
            publisher,
            ledger: Ledger::new(Progress::default()),
            mark,
            topic_grace: deployment.config.parking.topic_grace.max(SHORTEST_GRACE),
            pace: None,
            failed: false,
            safe: None,
        })
    }

    pub(super) fn limit(&mut self, rate: Option<NonZeroU32>) {
        self.pace = rate.map(|rate| (Duration::from_secs(1) / rate.get(), Instant::now()));
    }

    /// Whether the topic is compacted, or may be. Waits a little for a missing one.
    pub(super) async fn may_be_compacted(&mut self, topic: &str) -> Result<bool> {
        let mut facts = self.publisher.producer().describe(topic).await?;
        if facts == Err(Unavailable::Missing) {
            self.await_topic(topic).await?;
            facts = self.publisher.producer().describe(topic).await?;
        }
        Ok(facts.map_err(|why| Error::Failed(format!("topic {topic} {why}")))?.compacted != Some(false))
    }

    /// `Some` is why the topic cannot take this record. Dropping the future leaves it unsent.
    #[inline]
    pub(crate) async fn send(&mut self, mut record: Record<'_>, item: T) -> Result<Option<String>> {
        if self.pace.is_some() || self.is_full() {
            Box::pin(self.wait_for_turn()).await?;
        }
        record.headers.push((HEADER, Some(self.mark.as_bytes())));
        let mut placed = self.publisher.place(&record).await?;
        if placed.as_ref().is_err_and(Rejection::may_heal) {
            placed = Box::pin(self.publisher.place_by(&record, std::time::Instant::now() + self.topic_grace))
                .await?;
        }
        match placed {
            Ok(placement) => {
                let ticket = self.ledger.open(Progress::default(), item);
                self.publisher.send(&record, placement, ticket).inspect_err(|_| self.failed = true)?;
                Ok(None)
            }
            Err(Rejection::Record(reason)) => Ok(Some(reason)),
            Err(rejection) => Err(Error::Failed(rejection.to_string())),
        }
    }

    /// Takes in Kafka's answers. Call it after each burst of sends.
    pub(crate) fn collect(&mut self) -> Result<()> {
        let ledger = &mut self.ledger;
        let polled = self.publisher.poll(|ticket| _ = ledger.acknowledge(ticket));
        self.failed |= polled.is_err();
        self.gather();
        Ok(polled?)
    }

    /// Waits until every record is acknowledged.
    pub(crate) async fn settle(&mut self) -> Result<()> {
        self.wait_while(|this| !this.publisher.is_empty()).await
    }

    /// Lets what is in flight arrive if it can, so that little is repeated.
    pub(super) async fn stop(&mut self) -> Precautions {
        if self.failed || !matches!(timeout(LAST_CHANCE, self.settle()).await, Ok(Ok(()))) {
            let ledger = &mut self.ledger;
            self.publisher.abandon(|ticket| _ = ledger.acknowledge(ticket)).await;
            self.gather();
        }
        std::mem::take(self.publisher.precautions())
    }

    /// Adds the records acknowledged since the last call.
    pub(crate) fn count_into(&mut self, topics: &mut BTreeMap<String, u64>) {
        for (topic, records, _) in self.publisher.take_delivered() {
            *topics.entry(topic.to_owned()).or_default() += records;
        }
    }

    #[inline]
    fn is_full(&self) -> bool {
        !self.publisher.has_room() || self.ledger.len() >= MAX_ENTRIES
    }

    async fn await_topic(&mut self, topic: &str) -> Result<bool> {
        Ok(self.publisher.await_topic(topic, std::time::Instant::now() + self.topic_grace).await?)
    }

    async fn wait_for_turn(&mut self) -> Result<()> {
        if let Some((interval, due)) = self.pace {
            let now = Instant::now();
            if due > now {
                self.collect()?;
                sleep_until(due).await;
            }
            self.pace = Some((interval, due.max(now.checked_sub(BURST).unwrap_or(now)) + interval));
        }
        self.wait_while(Self::is_full).await
    }

    async fn wait_while(&mut self, busy: impl Fn(&Self) -> bool) -> Result<()> {
        let (mut unacknowledged, mut moved_at) = (self.ledger.len(), Instant::now());
        while busy(self) {
            self.publisher.hurry();
            self.publisher.activity().await;
            self.collect()?;
            if self.ledger.len() < unacknowledged {
                (unacknowledged, moved_at) = (self.ledger.len(), Instant::now());
            } else if moved_at.elapsed() > STALL {
                self.failed = true;
                return Err(Error::Transient(format!(
                    "Kafka has not acknowledged a record for {STALL:?}; `outboxd check` looks for the cause"
                )));
            }
        }
        Ok(())
    }

    fn gather(&mut self) {
        while let Some(item) = self.ledger.poll_safe() {
            self.safe = Some(item);
        }
    }
}
