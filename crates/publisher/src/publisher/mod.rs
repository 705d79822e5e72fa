use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use outboxd_router::Record;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{Producer as _, PurgeConfig};
use tokio::time::{sleep, timeout};

use crate::context::Report;
use crate::native::{self, Outgoing};
use crate::precautions::digest;
use crate::topic_state::{Topic, Waiting};
use crate::topics::Topics;
use crate::{Error, Flight, Outage, Placement, Precautions, Producer, Rejection, Sighting, topic};

mod failure;

/// Memory for records that are not acknowledged yet. A larger record goes alone.
const QUEUE_BYTES: usize = 6 << 20;
/// What librdkafka and we keep for each record, beyond its bytes.
const RECORD_COST: usize = 512;
/// A record is never rejected on facts older than this.
const FRESH: Duration = Duration::from_secs(1);
/// The topic of a record that has waited this long for its acknowledgement is looked at.
const LATE: Duration = Duration::from_secs(1);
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
    oldest: Option<Oldest>,
    /// The tickets and places of the records that Kafka has refused.
    failed: Vec<(u64, Placement)>,
    /// Whether the first failure was a topic's or a record's, so that another process would meet it too.
    is_topics_fault: Option<bool>,
    now: Instant,
    ticked: Instant,
    doubted: Instant,
    hurry: SyncSender<()>,
}

/// The oldest record in flight, and since when it has been that.
#[derive(Clone, Copy)]
struct Oldest {
    ticket: u64,
    placement: Placement,
    since: Instant,
}

struct InFlight {
    ticket: u64,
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
            failed: Vec::new(),
            is_topics_fault: None,
            now,
            ticked: now,
            doubted: now,
            hurry,
        }
    }

    /// Goes on with another producer. Every record must have been acknowledged.
    pub fn switch_to(&mut self, producer: Producer) {
        let mut next = Self::new(producer, std::mem::take(&mut self.precautions));
        next.topics.protected = std::mem::take(&mut self.topics.protected);
        *self = next;
    }

    /// Says whether the broker must not be asked to create this topic. By default it is asked.
    pub fn protect(&mut self, topic: String, is_protected: bool) {
        if is_protected {
            self.topics.protected.insert(topic);
        } else {
            self.topics.protected.remove(&topic);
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
            // Unavailable topics and partitions are refreshed in the background.
            let is_fresh = |rejection: &Rejection| rejection.may_heal() || topic.checked.elapsed() < FRESH;
            if topic.checked >= self.doubted && placed.as_ref().err().is_none_or(is_fresh) {
                return Ok(placed);
            }
        }
        let index = Box::pin(self.look_up(record.topic)).await?;
        Ok(self.place_in(index, record))
    }

    /// No record is placed, rejected or sent on what was known of its topic before this call.
    pub fn doubt_topics(&mut self) {
        self.doubted = Instant::now();
        self.topics.all.iter_mut().for_each(Topic::distrust_lanes);
    }

    /// Waits for an unavailable topic, and says whether it came before `deadline`.
    pub async fn await_topic(&mut self, topic: &str, deadline: Instant) -> Result<bool, Error> {
        self.await_until(topic, deadline, |this, index| this.topics.all[index].facts.is_ok()).await
    }

    /// As [`Self::place`], but waits until `deadline` for the record's topic and partition.
    pub async fn place_by(
        &mut self,
        record: &Record<'_>,
        deadline: Instant,
    ) -> Result<Result<Placement, Rejection>, Error> {
        let is_decided =
            |this: &mut Self, index| !this.place_in(index, record).is_err_and(|it| it.may_heal());
        self.await_until(record.topic, deadline, is_decided).await?;
        self.place(record).await
    }

    async fn await_until(
        &mut self,
        topic: &str,
        deadline: Instant,
        mut is_over: impl FnMut(&mut Self, usize) -> bool,
    ) -> Result<bool, Error> {
        while Instant::now() < deadline {
            self.hurry();
            sleep(TOPIC_POLL).await;
            // The background refresh does not run during this wait, and the caller may give up after it.
            self.topics.probe_leaders(topic, &mut self.precautions.stalls).await?;
            let index = self.look_up(topic).await?;
            if is_over(self, index) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether some partition takes records, so that a fault of `failing` is not the whole cluster's.
    /// Topics that took our records before decide; without any but `failing`, all that we can see do.
    pub async fn others_work(&mut self, failing: &str) -> Result<bool, Error> {
        let mut others: Vec<_> =
            self.precautions.proven.iter().filter(|name| *name != failing).cloned().collect();
        if others.is_empty() {
            others = self.producer.topic_names().await?;
        }
        for name in std::iter::once(failing.to_owned()).chain(others) {
            if let Ok(facts) = self.producer.describe(&name).await?
                && (0..facts.partitions)
                    .any(|partition| facts.outage(&name, partition, &self.precautions.stalls).is_none())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Why a partition took no records when it was last looked at.
    pub fn outage(&self, topic: &str, partition: i32) -> Option<Outage> {
        self.topics.all[self.topics.index_of(topic)?].partitions.get(partition as usize)?.outage
    }

    /// The topic and partition of the oldest record in flight, and since when it has been the oldest.
    pub fn oldest(&self) -> Option<(&str, i32, Instant)> {
        let Oldest { placement, since, .. } = self.oldest?;
        Some((&self.topics.all[placement.topic].name, placement.partition, since))
    }

    /// `ticket` comes back from [`poll`](Self::poll). Tickets rise.
    #[inline]
    pub fn send(&mut self, record: &Record<'_>, placement: Placement, ticket: u64) -> Result<(), Error> {
        let Placement { partition, size, .. } = placement;
        let topic = &mut self.topics.all[placement.topic];
        let digest = (topic.suspicion > 0).then(|| digest(record));
        let slot = self.in_flight.insert(ticket, InFlight { ticket, placement, digest });
        self.queued_bytes += size + RECORD_COST;
        topic.unsettled += 1;

        let window = topic.window();
        let lane = &mut topic.partitions[partition as usize].lane;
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
                Ok(()) => self.handle_ack(&sent, failure.is_none()),
                Err(code) => Err(self.handle_failure(&sent, code)),
            };
            failure = failure.or(result.err());
        }
        self.reports = reports;
        failure.map_or_else(|| self.tick(), Err)
    }

    /// Stops sending, and passes on what was acknowledged all the same, so that less is repeated.
    pub async fn abandon(&mut self, mut acknowledged: impl FnMut(u64)) {
        self.topics.all.iter_mut().flat_map(|topic| &mut topic.partitions).for_each(|it| it.lane.clear());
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

    /// What has been seen of the topics since the last call.
    pub fn take_sightings(&mut self) -> Vec<Sighting> {
        self.topics.take_sightings()
    }

    /// Whether an unavailable topic or partition has become available since the last call.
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
        let index = self.topics.look_up(name, &mut self.precautions.stalls).await?;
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
        topic.is_wanted |= topic.facts.is_err();
        let facts = topic.facts.as_ref().map_err(|why| Rejection::Topic(topic.name.clone(), *why))?;
        let size = topic::size(record);
        let objection = facts.objection(record, size, self.producer.message_limit);
        if let Some(reason) = objection.or_else(|| self.precautions.conviction(record)) {
            return Err(Rejection::Record(reason));
        }
        let is_compacted = facts.compacted == Some(true);
        let partition = topic.partition_for(record, size, facts.partitions)?;
        Ok(Placement { topic: index, partition, size, is_compacted })
    }

    #[inline]
    fn handle_ack(&mut self, sent: &InFlight, send_more: bool) -> Result<(), Error> {
        let Placement { partition, size, .. } = sent.placement;
        self.queued_bytes -= size + RECORD_COST;
        let topic = &mut self.topics.all[sent.placement.topic];
        topic.delivered = (topic.delivered.0 + 1, topic.delivered.1 + size as u64);
        topic.suspicion = topic.suspicion.saturating_sub(1);
        let state = &mut topic.partitions[partition as usize];
        state.lane.handle_ack(size, self.now);
        state.last_acknowledged = state.last_acknowledged.max(Some(sent.ticket));
        let window = topic.window();
        while send_more
            && let Some((record, slot)) =
                topic.partitions[partition as usize].lane.poll_send(window, self.now)
        {
            produce(topic, record.outgoing(partition), slot)?;
            if window < usize::MAX {
                let _ = self.hurry.try_send(());
            }
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<(), Error> {
        if self.now - self.ticked < TICK {
            return Ok(());
        }
        self.ticked = self.now;
        let oldest = self.in_flight.iter().min_by_key(|(ticket, _)| ticket);
        self.oldest = oldest.map(|&(ticket, InFlight { placement, .. })| {
            self.oldest.filter(|known| known.ticket == ticket).unwrap_or(Oldest {
                ticket,
                placement,
                since: self.now,
            })
        });
        let late = self
            .oldest
            .map(|oldest| (oldest.placement, self.now - oldest.since))
            .filter(|(_, waited)| *waited > LATE);
        self.topics.refresh(self.now, late, &mut self.precautions.stalls)?;
        self.oldest.map_or(Ok(()), |oldest| self.ensure_worth_waiting(oldest))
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
