//! The consumer loop.
//!
//! ```text
//! record --> BEGIN; claim; handler; COMMIT --> store the offset
//!               ^             | fails              ^
//!               +-- retries --+--> inbox_parked ---+
//! ```
//!
//! An offset is stored only once its event has taken effect or stands in `inbox_parked`, so a crash
//! can only repeat a delivery, and the claim makes a repeat do nothing.

use std::convert::Infallible;
use std::time::Duration;

use opentelemetry::context::FutureExt;
use rdkafka::ClientConfig;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_postgres::{Client, Statement, Transaction};

use crate::{Error, Event, HandlerError, parked};

const RETRY_DELAYS: [Duration; 4] =
    [Duration::from_millis(100), Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(15)];

/// How often `inbox_parked` is searched for events that may run.
const RELEASE_INTERVAL: Duration = Duration::from_secs(1);

/// NULL if the event must queue in `inbox_parked`, which `$5` skips for one that comes from there.
const CLAIM: &str = "
    SELECT CASE WHEN $5 OR NOT EXISTS (
        SELECT FROM inbox_parked WHERE consumer = $2 AND topic = $3 AND sha256(key) = sha256($4)
        UNION ALL SELECT FROM inbox_parked WHERE consumer = $2 AND event_id = $1
    ) THEN inbox_claim($1, $2) END";

/// The stored offset must not outlive the commit. This also fails if the handler ignored an error,
/// after which COMMIT would roll back and report success.
const BEFORE_COMMIT: &str = "
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'";

/// What became of a delivery. In each case it is safe to acknowledge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Applied,
    /// It had taken effect before.
    Duplicate,
    /// It stands in `inbox_parked`: it failed, or an earlier event of its topic and key did.
    Parked,
}

/// One worker of a consumer. Start several, each with its own connection, to share the partitions.
///
/// ```no_run
/// use outboxd_client::Inbox;
///
/// # async fn example(db: tokio_postgres::Client) -> Result<(), outboxd_client::Error> {
/// let mut kafka = rdkafka::ClientConfig::new();
/// kafka.set("bootstrap.servers", "localhost:9092");
/// let mut inbox = Inbox::new(db, "shipping").await?;
/// let Err(error) = inbox
///     .consume(&kafka, &["order.paid"], async |transaction, event| {
///         let order: serde_json::Value = event.json()?;
///         transaction.execute("INSERT INTO shipments (contents) VALUES ($1)", &[&order]).await?;
///         Ok(())
///     })
///     .await;
/// # Err(error) }
/// ```
#[derive(Debug)]
pub struct Inbox {
    db: Client,
    consumer: String,
    claim: Statement,
    retry_delays: Vec<Duration>,
}

impl Inbox {
    /// `consumer` scopes the claims, so renaming it makes every event new again.
    pub async fn new(db: Client, consumer: &str) -> Result<Self, Error> {
        let claim = db.prepare(CLAIM).await?;
        Ok(Self { db, consumer: consumer.to_owned(), claim, retry_delays: RETRY_DELAYS.into() })
    }

    /// The pauses before each retry of a failing handler. By default there are four, 20 s in all.
    #[must_use]
    pub fn retry_delays(self, delays: impl Into<Vec<Duration>>) -> Self {
        Self { retry_delays: delays.into(), ..self }
    }

    /// Applies the events of `topics` until the database or the Kafka consumer fails for good.
    ///
    /// The claim and all that `handler` does in its transaction, [`enqueue`](crate::enqueue())
    /// included, commit together. Drop the future to stop; that is safe at any point.
    ///
    /// Unless `kafka` says otherwise, the group is named after the consumer and starts at the
    /// earliest offset.
    pub async fn consume(
        &mut self,
        kafka: &ClientConfig,
        topics: &[&str],
        handler: impl AsyncFn(&Transaction<'_>, &Event) -> Result<(), HandlerError>,
    ) -> Result<Infallible, Error> {
        let kafka = self.subscribe(kafka.clone(), topics)?;
        loop {
            self.release_parked(&handler).await?;
            let until = Instant::now() + RELEASE_INTERVAL;
            while Instant::now() < until {
                let record = match timeout_at(until, kafka.recv()).await {
                    Ok(Ok(record)) => record,
                    Ok(Err(error @ KafkaError::MessageConsumptionFatal(_))) => return Err(error.into()),
                    Ok(Err(error)) => {
                        tracing::warn!(consumer = self.consumer, %error, "cannot consume; still trying");
                        continue;
                    }
                    Err(_) => break,
                };
                match Event::from_record(&record) {
                    Ok(event) => self.apply(&event, &handler).await?,
                    Err(event) => {
                        self.park(&event, Some("no `id` header of 1 to 1024 bytes of text")).await?
                    }
                };
                match kafka.store_offset_from_message(&record) {
                    // The partition has moved; its new owner will find the claim.
                    Err(KafkaError::StoreOffset(RDKafkaErrorCode::State)) => {}
                    stored => stored?,
                }
            }
        }
    }

    /// Applies one event, for a loop of your own. Acknowledge it only after this returns `Ok`, and
    /// call [`release_parked`](Self::release_parked) now and then.
    pub async fn apply(
        &mut self,
        event: &Event,
        handler: &impl AsyncFn(&Transaction<'_>, &Event) -> Result<(), HandlerError>,
    ) -> Result<Outcome, Error> {
        self.persevere(event, false, handler).await
    }

    /// Applies, in order, the parked events that no error holds back any more.
    pub async fn release_parked(
        &mut self,
        handler: &impl AsyncFn(&Transaction<'_>, &Event) -> Result<(), HandlerError>,
    ) -> Result<(), Error> {
        let mut after = 0;
        while let Some((seq, event)) = parked::next_due(&self.db, &self.consumer, after).await? {
            if self.persevere(&event, true, handler).await? != Outcome::Parked {
                parked::remove(&self.db, &self.consumer, &event).await?;
            }
            after = seq;
        }
        Ok(())
    }

    fn subscribe(&self, mut config: ClientConfig, topics: &[&str]) -> Result<StreamConsumer, KafkaError> {
        let defaults = [
            ("group.id", self.consumer.as_str()),
            ("auto.offset.reset", "earliest"),
            // A topic often appears only with its first event; librdkafka would look every five minutes.
            ("topic.metadata.refresh.interval.ms", "5000"),
        ];
        for (name, value) in defaults {
            if config.get(name).is_none() {
                config.set(name, value);
            }
        }
        config.set("enable.auto.offset.store", "false").set("enable.auto.commit", "true");
        let kafka: StreamConsumer = config.create()?;
        kafka.subscribe(topics)?;
        Ok(kafka)
    }

    async fn persevere(
        &mut self,
        event: &Event,
        released: bool,
        handler: &impl AsyncFn(&Transaction<'_>, &Event) -> Result<(), HandlerError>,
    ) -> Result<Outcome, Error> {
        let mut retries = 0;
        loop {
            // A broken connection ends the loop here, so an outage parks nothing.
            let transaction = self.db.transaction().await?;
            let error =
                match attempt(transaction, &self.claim, &self.consumer, event, released, handler).await {
                    Ok(Outcome::Parked) => return self.park(event, None).await,
                    Ok(outcome) => return Ok(outcome),
                    Err(error) => error,
                };
            let Some(&delay) = self.retry_delays.get(retries) else {
                return self.park(event, Some(&with_causes(&*error))).await;
            };
            // The error itself can quote the payload, so it goes only to the table.
            tracing::warn!(consumer = self.consumer, id = ?event.id, ?delay, "handler failed; will retry");
            sleep(delay).await;
            retries += 1;
        }
    }

    async fn park(&self, event: &Event, error: Option<&str>) -> Result<Outcome, Error> {
        if !parked::park(&self.db, &self.consumer, event, error).await? {
            return Ok(Outcome::Duplicate);
        }
        let (consumer, id) = (&self.consumer, &event.id);
        match error {
            Some(_) => tracing::error!(consumer, ?id, "event set aside; its error is in table inbox_parked"),
            None => tracing::warn!(consumer, ?id, "event queued behind a failed one in table inbox_parked"),
        }
        Ok(Outcome::Parked)
    }
}

async fn attempt(
    transaction: Transaction<'_>,
    claim: &Statement,
    consumer: &str,
    event: &Event,
    released: bool,
    handler: &impl AsyncFn(&Transaction<'_>, &Event) -> Result<(), HandlerError>,
) -> Result<Outcome, HandlerError> {
    let row =
        transaction.query_one(claim, &[&event.id, &consumer, &event.topic, &event.key, &released]).await?;
    match row.try_get(0)? {
        None => Ok(Outcome::Parked),
        Some(false) => Ok(Outcome::Duplicate),
        Some(true) => {
            handler(&transaction, event).with_context(event.span()).await?;
            transaction.batch_execute(BEFORE_COMMIT).await?;
            transaction.commit().await?;
            Ok(Outcome::Applied)
        }
    }
}

fn with_causes(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(cause) => format!("{error}: {}", with_causes(cause)),
        None => error.to_string(),
    }
}
