use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use outboxd_router::Record;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{Producer as _, PurgeConfig};
use tokio::time::{sleep, timeout};

use crate::context::Report;
use crate::native::{self, Outgoing};
use crate::precautions::digest;
use crate::topics::{Topic, Topics, Waiting};
use crate::{Error, Flight, Precautions, Producer, Unavailable, topic};

/// Memory for records that are not acknowledged yet. A larger record goes alone.
const QUEUE_BYTES: usize = 6 << 20;
/// What librdkafka and we keep for each record, beyond its bytes.
const RECORD_COST: usize = 512;
/// How long Kafka may leave the oldest record unacknowledged, plus a second for each MiB in flight.
const STALL: Duration = Duration::from_secs(15);
/// A record is never rejected on facts older than this.
const FRESH: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);
const HURRY: Duration = Duration::from_millis(20);
const TOPIC_POLL: Duration = Duration::from_millis(50);

/// Sends records in order and reports their acknowledgements.
///
/// While [`has_room`](Self::has_room): [`place`](Self::place) a record, then [`send`](Self::send) it.
/// Call [`poll`](Self::poll) after each [`activity`](Self::activity) and each burst of sends.
pub struct Publisher {
    producer: Producer,
    topics: Topics,
    precautions: Precautions,
    in_flight: Flight<InFlight>,
    queued_bytes: usize,
    reports: Vec<Report>,
    /// The oldest ticket in flight, and since when it has been that.
    oldest: Option<(u64, Instant)>,
    now: Instant,
    ticked: Instant,
    doubted: Instant,
    hurry: SyncSender<()>,
}

/// Where a record goes.
#[derive(Debug, Clone, Copy)]
pub struct Placement {
    topic: usize,
    partition: i32,
    size: usize,
}

/// Why a record cannot be sent.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    /// The topic cannot take this record.
    #[error("{0}")]
    Record(String),
    /// The topic takes no record for now.
    #[error("topic {0} {1}")]
    Topic(String, Unavailable),
}

struct InFlight {
    placement: Placement,
    /// Set if the record travels alone, so that a refusal is its own fault.
    digest: Option<u64>,
}

impl Publisher {
    pub fn new(producer: Producer, precautions: Precautions) -> Self {
        let (hurry, requests) = sync_channel(1);
        let client = producer.client.clone();
        // Ends with the publisher, and usually takes the slow destruction of the client with it.
        std::thread::spawn(move || requests.iter().for_each(|()| native::flush(&client, HURRY)));
        let now = Instant::now();
        Self {
            topics: Topics::new(producer.clone()),
            producer,
            precautions,
            in_flight: Flight::default(),
            queued_bytes: 0,
            reports: Vec::new(),
            oldest: None,
            now,
            ticked: now,
            doubted: now,
            hurry,
        }
    }

    pub fn producer(&self) -> &Producer {
        &self.producer
    }

    pub fn precautions(&mut self) -> &mut Precautions {
        &mut self.precautions
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.queued_bytes < QUEUE_BYTES
    }

    /// Whether every record sent has been acknowledged.
    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Checks the record against its topic, and picks the partition. Waits for the broker only on
    /// meeting a topic, after [`Self::doubt_topics`], and before rejecting a record.
    #[inline]
    pub async fn place(&mut self, record: &Record<'_>) -> Result<Result<Placement, Rejection>, Error> {
        if let Some(index) = self.topics.index_of(record.topic) {
            let placed = self.place_in(index, record);
            let topic = &self.topics.all[index];
            // Unavailable topics are refreshed in the background.
            let is_fresh = || topic.facts.is_err() || topic.checked.elapsed() < FRESH;
            if topic.checked >= self.doubted && (placed.is_ok() || is_fresh()) {
                return Ok(placed);
            }
        }
        let index = Box::pin(self.look_up(record.topic)).await?;
        Ok(self.place_in(index, record))
    }

    /// No record is placed, rejected or sent on what was known of its topic before this call.
    pub fn doubt_topics(&mut self) {
        self.doubted = Instant::now();
        self.topics.all.iter_mut().flat_map(|topic| &mut topic.lanes).for_each(|lane| lane.distrust());
    }

    /// Waits for an unavailable topic, and says whether it came before `deadline`.
    pub async fn await_topic(&mut self, topic: &str, deadline: Instant) -> Result<bool, Error> {
        while Instant::now() < deadline {
            self.hurry();
            sleep(TOPIC_POLL).await;
            let index = self.look_up(topic).await?;
            if self.topics.all[index].facts.is_ok() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether some topic other than `failing` takes records, so that the fault is not the cluster's.
    /// Topics that took our records before decide; without any, the others that we can see do.
    pub async fn others_work(&mut self, failing: &str) -> Result<bool, Error> {
        let mut others: Vec<_> =
            self.precautions.proven.iter().filter(|name| *name != failing).cloned().collect();
        if others.is_empty() {
            others = self.producer.topic_names().await?;
        }
        for name in others {
            if self.producer.describe(&name).await?.is_ok() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `ticket` comes back from [`poll`](Self::poll). Tickets rise.
    #[inline]
    pub fn send(&mut self, record: &Record<'_>, placement: Placement, ticket: u64) -> Result<(), Error> {
        let Placement { partition, size, .. } = placement;
        let topic = &mut self.topics.all[placement.topic];
        let digest = (topic.suspicion > 0).then(|| digest(record));
        let slot = self.in_flight.insert(ticket, InFlight { placement, digest });
        self.queued_bytes += size + RECORD_COST;
        topic.unsettled += 1;

        let window = topic.window();
        let lane = &mut topic.lanes[partition as usize];
        if !lane.try_send(size, window, self.now) {
            lane.enqueue((Waiting::new(record), slot), size);
            return Ok(());
        }
        let Record { key, value, timestamp, .. } = *record;
        produce(
            topic,
            Outgoing { partition, key, value, headers: record.headers.iter().copied(), timestamp },
            slot,
        )
    }

    /// Sends what is queued without waiting for fuller batches. Call it whenever no more is coming soon.
    pub fn hurry(&self) {
        if !self.is_empty() {
            // A full channel means that a request is already waiting.
            let _ = self.hurry.try_send(());
        }
    }

    /// Waits for delivery reports, or a moment. Cancel safe.
    pub async fn activity(&self) {
        let _ = timeout(TICK, self.producer.context().reported()).await;
    }

    /// Passes on the tickets that Kafka has acknowledged. After an error, use only [`Self::abandon`].
    pub fn poll(&mut self, mut acknowledged: impl FnMut(u64)) -> Result<(), Error> {
        self.now = Instant::now();
        let mut reports = std::mem::take(&mut self.reports);
        self.producer.context().swap_reports(&mut reports);
        let mut failure = None;
        for Report { slot, outcome } in reports.drain(..) {
            let Some((sent, outcome)) = self.in_flight.handle_report(slot, outcome, &mut acknowledged) else {
                continue;
            };
            let result = match outcome {
                Ok(()) => self.handle_ack(sent.placement, failure.is_none()),
                Err(code) => Err(self.handle_failure(&sent, code)),
            };
            failure = failure.or(result.err());
        }
        self.reports = reports;
        failure.map_or_else(|| self.tick(), Err)
    }

    /// Stops sending, and passes on what was acknowledged all the same, so that less is repeated.
    pub async fn abandon(&mut self, mut acknowledged: impl FnMut(u64)) {
        self.topics.all.iter_mut().flat_map(|topic| &mut topic.lanes).for_each(|lane| lane.clear());
        self.producer.client.purge(PurgeConfig::default().queue().non_blocking());
        let deadline = Instant::now() + 2 * TICK;
        loop {
            // The first error has been reported. Later ones only add to the precautions.
            let _ = self.poll(&mut acknowledged);
            if self.producer.client.in_flight_count() == 0 || Instant::now() > deadline {
                let _ = self.poll(&mut acknowledged);
                return;
            }
            sleep(HURRY).await;
        }
    }

    /// Says that a restart will not resend anything acknowledged so far.
    pub fn settled(&mut self) {
        self.topics.all.iter_mut().for_each(|topic| topic.unsettled = 0);
        for (_, sent) in self.in_flight.iter() {
            self.topics.all[sent.placement.topic].unsettled += 1;
        }
    }

    /// Whether an unavailable topic has become available since the last call.
    pub fn take_healed(&mut self) -> bool {
        std::mem::take(&mut self.topics.healed)
    }

    /// Topic, records and bytes acknowledged since the last call.
    pub fn take_delivered(&mut self) -> impl Iterator<Item = (&str, u64, u64)> {
        self.topics.all.iter_mut().filter(|topic| topic.delivered.0 > 0).map(|topic| {
            let (records, bytes) = std::mem::take(&mut topic.delivered);
            (topic.name.as_str(), records, bytes)
        })
    }

    async fn look_up(&mut self, name: &str) -> Result<usize, Error> {
        let index = self.topics.look_up(name).await?;
        let topic = &mut self.topics.all[index];
        topic.suspicion += self.precautions.take_suspicion(name);
        if topic.facts.is_ok() {
            self.precautions.proven.insert(name.to_owned());
        }
        Ok(index)
    }

    #[inline]
    fn place_in(&mut self, index: usize, record: &Record<'_>) -> Result<Placement, Rejection> {
        let topic = &mut self.topics.all[index];
        let facts = topic.facts.as_ref().map_err(|why| Rejection::Topic(topic.name.clone(), *why))?;
        let size = topic::size(record);
        let objection = facts.objection(record, size, self.producer.message_limit);
        match objection.or_else(|| self.precautions.conviction(record)) {
            Some(reason) => Err(Rejection::Record(reason)),
            None => Ok(Placement {
                topic: index,
                partition: topic.partition_for(record, size, facts.partitions),
                size,
            }),
        }
    }

    #[inline]
    fn handle_ack(&mut self, placement: Placement, send_more: bool) -> Result<(), Error> {
        let Placement { partition, size, .. } = placement;
        self.queued_bytes -= size + RECORD_COST;
        let topic = &mut self.topics.all[placement.topic];
        topic.delivered = (topic.delivered.0 + 1, topic.delivered.1 + size as u64);
        topic.suspicion = topic.suspicion.saturating_sub(1);
        topic.lanes[partition as usize].handle_ack(size, self.now);
        let window = topic.window();
        while send_more
            && let Some((record, slot)) = topic.lanes[partition as usize].poll_send(window, self.now)
        {
            produce(topic, record.outgoing(partition), slot)?;
            if window < usize::MAX {
                let _ = self.hurry.try_send(());
            }
        }
        Ok(())
    }

    fn handle_failure(&mut self, sent: &InFlight, code: RDKafkaErrorCode) -> Error {
        use RDKafkaErrorCode::*;
        let topic = &self.topics.all[sent.placement.topic];
        let reason = match code {
            Inconsistent => "it was reported as delivered without an offset, which proves nothing".to_owned(),
            PurgeQueue | PurgeInflight => {
                self.producer.client.client().fatal_error().unzip().1.unwrap_or(code.to_string())
            }
            _ => code.to_string(),
        };
        if matches!(
            code,
            MessageSizeTooLarge
                | MessageBatchTooLarge
                | InvalidRecord
                | InvalidDifferentRecord
                | InvalidTimestamp
        ) {
            match sent.digest.filter(|_| topic.suspicion > 0) {
                Some(digest) => {
                    self.precautions.convict(digest, format!("topic {} refused it: {reason}", topic.name))
                }
                None => self.precautions.suspect(&topic.name, topic.unsettled),
            }
        }
        Error::Delivery { topic: topic.name.clone(), reason }
    }

    fn tick(&mut self) -> Result<(), Error> {
        if self.now - self.ticked < TICK {
            return Ok(());
        }
        self.ticked = self.now;
        let oldest = self.in_flight.iter().min_by_key(|(ticket, _)| ticket);
        let since =
            |ticket| self.oldest.filter(|(known, _)| *known == ticket).map_or(self.now, |(_, since)| since);
        self.oldest = oldest.map(|(ticket, _)| (*ticket, since(*ticket)));
        let patience = STALL + Duration::from_secs(self.queued_bytes as u64 >> 20);
        if let Some(((_, sent), (_, since))) = oldest.zip(self.oldest)
            && self.now - since > patience
        {
            let Placement { topic, partition, .. } = sent.placement;
            let trouble = self.producer.context().trouble().map(|trouble| format!(" ({})", trouble.reason));
            return Err(Error::Delivery {
                topic: self.topics.all[topic].name.clone(),
                reason: format!(
                    "partition {partition} acknowledged nothing for {patience:?}{}",
                    trouble.unwrap_or_default()
                ),
            });
        }
        self.topics.refresh(self.now)
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        // Clones of the producer may live on, and must not deliver what a successor will resend.
        self.producer.client.purge(PurgeConfig::default().queue().inflight().non_blocking());
    }
}

#[inline]
fn produce<'a>(
    topic: &Topic,
    record: Outgoing<'a, impl ExactSizeIterator<Item = (&'a str, Option<&'a [u8]>)>>,
    slot: usize,
) -> Result<(), Error> {
    let handle = topic.handle.as_ref().ok_or(RDKafkaErrorCode::UnknownTopic);
    handle
        .and_then(|handle| handle.produce(record, slot))
        .map_err(|code| Error::Delivery { topic: topic.name.clone(), reason: code.to_string() })
}
