//! Sends marked records through a publisher of its own, and knows the acknowledged prefix.
//!
//! It has no transactional id, so it fences nobody, whatever the relay's delivery mode.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use outboxd_base::{Error, Result};
use outboxd_engine::{Progress, Sender};
use outboxd_kafka::Producer;
use outboxd_publisher::{Placement, Precautions, Rejection, Transport};
use outboxd_relay::Deployment;
use outboxd_router::Record;
use tokio::time::{Instant, sleep_until, timeout};

/// Marks a record that was sent again. Its value is `replay` or `repair`.
const HEADER: &str = "outboxd-replay";

/// A replay cannot park, so it waits at least this long for a topic, however short `parking.topic_grace` is.
const SHORTEST_GRACE: Duration = Duration::from_secs(10);
const LAST_CHANCE: Duration = Duration::from_secs(3);
/// How far a limited rate may make up for lost time.
const BURST: Duration = Duration::from_millis(20);

/// `T` says how far the source has got with a record.
pub(crate) struct Resender<T> {
    sender: Sender<Producer, T>,
    mark: &'static str,
    topic_grace: Duration,
    /// The time for one record, and when the next is due.
    pace: Option<(Duration, Instant)>,
    has_failed: bool,
    /// The last record that was acknowledged with all before it.
    pub(crate) safe: Option<T>,
}

impl<T> Resender<T> {
    pub(crate) async fn connect(
        deployment: &Deployment,
        mark: &'static str,
        rate: Option<NonZeroU32>,
        precautions: Precautions,
    ) -> Result<Self> {
        let producer = Producer::inspect(&deployment.config.kafka).await?;
        let known = deployment.store().topics(None).await?;
        Ok(Self {
            sender: Sender::new(producer, precautions, known, Progress::default()),
            mark,
            topic_grace: deployment.config.parking.topic_grace.max(SHORTEST_GRACE),
            pace: rate.map(|rate| (Duration::from_secs(1) / rate.get(), Instant::now())),
            has_failed: false,
            safe: None,
        })
    }

    /// Whether the record's topic is compacted, or may be.
    pub(crate) async fn may_be_compacted(&mut self, record: &Record<'_>) -> Result<bool> {
        // Placing the record waits for a missing topic, and fails if it does not come.
        let _ = self.place(record).await?;
        let facts = self.sender.publisher.transport().describe(record.topic).await?;
        Ok(!facts.is_ok_and(|facts| facts.compacted == Some(false)))
    }

    /// `Some` is why the topic cannot take this record. Dropping the future leaves it unsent.
    #[inline]
    pub(crate) async fn send(&mut self, mut record: Record<'_>, item: T) -> Result<Option<String>> {
        if self.pace.is_some() || !self.sender.has_room() {
            Box::pin(self.wait_for_turn()).await?;
        }
        record.headers.push((HEADER, Some(self.mark.as_bytes())));
        let placement = match self.place(&record).await? {
            Ok(placement) => placement,
            Err(reason) => return Ok(Some(reason)),
        };
        self.sender
            .send(&record, placement, Progress::default(), item)
            .inspect_err(|_| self.has_failed = true)?;
        Ok(None)
    }

    /// Takes in Kafka's answers. Call it after each burst of sends.
    pub(crate) fn collect(&mut self) -> Result<()> {
        let collected = self.sender.collect(|_| {}).inspect_err(|_| self.has_failed = true);
        self.gather();
        collected
    }

    /// Waits until every record is acknowledged.
    pub(crate) async fn settle(&mut self) -> Result<()> {
        self.wait_until(|sender| sender.publisher.is_empty()).await
    }

    /// Lets what is in flight arrive if it can, so that little is repeated.
    pub(crate) async fn stop(&mut self) -> Precautions {
        if self.has_failed || !matches!(timeout(LAST_CHANCE, self.settle()).await, Ok(Ok(()))) {
            self.sender.abandon(|_| {}).await;
            self.gather();
        }
        std::mem::take(self.sender.publisher.precautions())
    }

    /// Adds the records acknowledged since the last call.
    pub(crate) fn count_into(&mut self, topics: &mut BTreeMap<String, u64>) {
        for (topic, records, _) in self.sender.publisher.take_delivered() {
            *topics.entry(topic.to_owned()).or_default() += records;
        }
    }

    #[inline]
    async fn place(&mut self, record: &Record<'_>) -> Result<Result<Placement, String>> {
        let mut placed = self.sender.publisher.place(record).await?;
        if placed.as_ref().is_err_and(Rejection::may_heal) {
            placed = Box::pin(self.sender.publisher.place_within(record, self.topic_grace)).await?;
        }
        match placed {
            Err(rejection) if rejection.may_heal() => Err(Error::Failed(rejection.to_string())),
            placed => Ok(placed.map_err(|rejection| rejection.to_string())),
        }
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
        self.wait_until(Sender::has_room).await
    }

    /// The publisher fails by itself once Kafka has left a record unanswered for too long.
    async fn wait_until(&mut self, is_done: impl Fn(&Sender<Producer, T>) -> bool) -> Result<()> {
        while !is_done(&self.sender) {
            self.sender.publisher.flush();
            self.sender.publisher.activity().await;
            self.collect()?;
        }
        Ok(())
    }

    fn gather(&mut self) {
        self.safe = std::iter::from_fn(|| self.sender.ledger.poll_safe()).last().or(self.safe.take());
    }
}
