use std::time::{Duration, Instant};

use outboxd_base::Runtime;
use outboxd_router::Record;
use slab::Slab;

use crate::metadata::Metadata;
use crate::precautions::digest;
use crate::topic::{QueuedRecord, Topic};
use crate::{
    Error, Outage, Outgoing, Placement, Precautions, Rejection, Report, TopicUpdate, Transport, record_size,
};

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
const TOPIC_POLL: Duration = Duration::from_millis(50);

/// Sends records in order and reports their acknowledgements.
///
/// While [`has_room`](Self::has_room): [`place`](Self::place) a record, then [`send`](Self::send) it.
/// Call [`poll`](Self::poll) after each [`activity`](Self::activity) and each burst of sends.
pub struct Publisher<T: Transport> {
    metadata: Metadata<T>,
    precautions: Precautions,
    in_flight: Slab<InFlight>,
    queued_bytes: usize,
    reports: Vec<Report>,
    oldest: Option<Oldest>,
    /// The tickets and places of the records that Kafka has refused.
    failed: Vec<(u64, Placement)>,
    /// Whether the first failure was a topic's or a record's, so that another process would meet it too.
    is_topics_fault: Option<bool>,
    now: Instant,
    ticked: Instant,
    invalidated: Instant,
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

impl<T: Transport> Publisher<T> {
    /// The broker is never asked to create the `protected` topics.
    pub fn new(transport: T, precautions: Precautions, protected: impl IntoIterator<Item = String>) -> Self {
        let now = T::Runtime::now();
        Self {
            metadata: Metadata::new(transport, protected.into_iter().collect()),
            precautions,
            in_flight: Slab::new(),
            queued_bytes: 0,
            reports: Vec::new(),
            oldest: None,
            failed: Vec::new(),
            is_topics_fault: None,
            now,
            ticked: now,
            invalidated: now,
        }
    }

    /// Goes on with another producer. Every record must have been acknowledged.
    pub fn switch_to(&mut self, transport: T) {
        *self = Self::new(transport, std::mem::take(&mut self.precautions), self.metadata.protected.drain());
    }

    /// Says whether the broker must not be asked to create this topic. By default it is asked.
    pub fn protect(&mut self, topic: String, is_protected: bool) {
        if is_protected {
            self.metadata.protected.insert(topic);
        } else {
            self.metadata.protected.remove(&topic);
        }
    }

    pub fn transport(&self) -> &T {
        &self.metadata.transport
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
    /// meeting a topic, after [`Self::invalidate_topics`], and before rejecting a record.
    #[inline]
    pub async fn place(&mut self, record: &Record<'_>) -> Result<Result<Placement, Rejection>, Error> {
        if let Some(index) = self.metadata.index_of(record.topic) {
            let placed = self.place_in(index, record);
            let topic = &self.metadata.topics[index];
            // Unavailable topics and partitions are refreshed in the background.
            let is_fresh =
                |rejection: &Rejection| rejection.may_heal() || T::Runtime::now() - topic.checked < FRESH;
            if topic.checked >= self.invalidated && placed.as_ref().err().is_none_or(is_fresh) {
                return Ok(placed);
            }
        }
        let index = Box::pin(self.look_up(record.topic)).await?;
        Ok(self.place_in(index, record))
    }

    /// No record is placed, rejected or sent on what was known of its topic before this call.
    pub fn invalidate_topics(&mut self) {
        self.invalidated = T::Runtime::now();
        self.metadata.topics.iter_mut().for_each(Topic::reset_lanes);
    }

    /// As [`Self::place`], but waits up to `patience` for the record's topic and partition.
    pub async fn place_within(
        &mut self,
        record: &Record<'_>,
        patience: Duration,
    ) -> Result<Result<Placement, Rejection>, Error> {
        let deadline = T::Runtime::now() + patience;
        while T::Runtime::now() < deadline {
            self.flush();
            T::Runtime::sleep(TOPIC_POLL).await;
            // The background refresh does not run during this wait, and the caller may give up after it.
            self.metadata.probe_leaders(record.topic, &mut self.precautions.stalls).await?;
            let index = self.look_up(record.topic).await?;
            if !self.place_in(index, record).is_err_and(|it| it.may_heal()) {
                break;
            }
        }
        self.place(record).await
    }

    /// Whether some partition takes records, so that a fault of `failing` is not the whole cluster's.
    /// Topics that took our records before decide; without any but `failing`, all that we can see do.
    pub async fn others_work(&mut self, failing: &str) -> Result<bool, Error> {
        let mut others: Vec<_> =
            self.precautions.working_topics.iter().filter(|name| *name != failing).cloned().collect();
        if others.is_empty() {
            others = self.transport().topic_names().await?;
        }
        for name in std::iter::once(failing.to_owned()).chain(others) {
            if let Ok(facts) = self.transport().describe(&name).await?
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
        self.metadata.topics[self.metadata.index_of(topic)?].partitions.get(partition as usize)?.outage
    }

    /// The topic and partition of the oldest record in flight, and since when it has been the oldest.
    pub fn oldest(&self) -> Option<(&str, i32, Instant)> {
        let Oldest { placement, since, .. } = self.oldest?;
        Some((&self.metadata.topics[placement.topic].name, placement.partition, since))
    }

    /// `ticket` comes back from [`poll`](Self::poll). Tickets rise.
    #[inline]
    pub fn send(&mut self, record: &Record<'_>, placement: Placement, ticket: u64) -> Result<(), Error> {
        let Placement { partition, size, .. } = placement;
        let topic = &mut self.metadata.topics[placement.topic];
        let digest = (topic.isolated > 0).then(|| digest(record));
        let slot = self.in_flight.insert(InFlight { ticket, placement, digest });
        self.queued_bytes += size + RECORD_COST;
        topic.unsettled += 1;

        let window = topic.window();
        let lane = &mut topic.partitions[partition as usize].lane;
        if !lane.try_send(size, window, T::Runtime::now) {
            lane.enqueue((QueuedRecord::new(record), slot), size);
            return Ok(());
        }
        let Record { key, value, timestamp, .. } = *record;
        produce::<T>(topic, Outgoing { partition, key, value, headers: &record.headers, timestamp }, slot)
    }

    /// Sends what is queued without waiting for fuller batches. Call it whenever no more is coming soon.
    pub fn flush(&self) {
        if !self.is_empty() {
            self.transport().flush();
        }
    }

    /// Waits for delivery reports, or a moment. Cancel safe.
    pub async fn activity(&self) {
        T::Runtime::timeout(TICK, self.transport().reported()).await;
    }

    /// Passes on the tickets that Kafka has acknowledged. After an error, use only [`Self::abandon`].
    pub fn poll(&mut self, mut acknowledged: impl FnMut(u64)) -> Result<(), Error> {
        self.now = T::Runtime::now();
        let mut reports = std::mem::take(&mut self.reports);
        self.transport().take_reports(&mut reports);
        let mut failure = None;
        for Report { slot, outcome } in reports.drain(..) {
            let Some(sent) = self.in_flight.try_remove(slot) else { continue };
            let result = match outcome {
                Ok(()) => {
                    acknowledged(sent.ticket);
                    self.handle_ack(&sent, failure.is_none())
                }
                Err(cause) => Err(self.handle_failure(&sent, *cause)),
            };
            failure = failure.or(result.err());
        }
        self.reports = reports;
        failure.map_or_else(|| self.tick(), Err)
    }

    /// Stops sending, and passes on what was acknowledged all the same, so that less is repeated.
    pub async fn abandon(&mut self, mut acknowledged: impl FnMut(u64)) {
        self.metadata
            .topics
            .iter_mut()
            .flat_map(|topic| &mut topic.partitions)
            .for_each(|it| it.lane.clear());
        self.transport().purge(false);
        let deadline = T::Runtime::now() + 2 * TICK;
        loop {
            let is_over = self.transport().is_idle() || T::Runtime::now() > deadline;
            // The first error has been reported. Later ones only add to the precautions.
            let _ = self.poll(&mut acknowledged);
            if is_over {
                return;
            }
            T::Runtime::sleep(TOPIC_POLL).await;
        }
    }

    /// Says that a restart will not resend anything acknowledged so far.
    pub fn handle_durable(&mut self) {
        for topic in &mut self.metadata.topics {
            topic.unsettled = 0;
            if let Some(left) =
                self.precautions.to_isolate.get_mut(&topic.name).filter(|_| topic.has_taken_precautions)
            {
                *left = topic.isolated;
            }
        }
        for (_, sent) in self.in_flight.iter() {
            self.metadata.topics[sent.placement.topic].unsettled += 1;
        }
    }

    /// What has been seen of the topics since the last call.
    pub fn take_topic_updates(&mut self) -> Vec<TopicUpdate> {
        self.metadata.take_updates()
    }

    /// Whether an unavailable topic or partition has become available since the last call.
    pub fn take_healed(&mut self) -> bool {
        std::mem::take(&mut self.metadata.healed)
    }

    /// Topic, records and bytes acknowledged since the last call.
    pub fn take_delivered(&mut self) -> impl Iterator<Item = (&str, u64, u64)> {
        self.metadata.topics.iter_mut().filter(|topic| topic.delivered.0 > 0).map(|topic| {
            let (records, bytes) = std::mem::take(&mut topic.delivered);
            (topic.name.as_str(), records, bytes)
        })
    }

    async fn look_up(&mut self, name: &str) -> Result<usize, Error> {
        let index = self.metadata.look_up(name, &mut self.precautions.stalls).await?;
        let topic = &mut self.metadata.topics[index];
        if !std::mem::replace(&mut topic.has_taken_precautions, true) {
            topic.isolated = self.precautions.to_isolate.get(name).copied().unwrap_or(0);
        }
        if topic.facts.is_ok() {
            self.precautions.working_topics.insert(name.to_owned());
        }
        Ok(index)
    }

    #[inline]
    fn place_in(&mut self, index: usize, record: &Record<'_>) -> Result<Placement, Rejection> {
        let topic = &mut self.metadata.topics[index];
        topic.is_wanted |= topic.facts.is_err();
        let facts = topic.facts.as_ref().map_err(|why| Rejection::Topic(topic.name.clone(), *why))?;
        let size = record_size(record);
        let objection = facts.objection::<T::Runtime>(record, size, self.metadata.transport.limits().record);
        if let Some(reason) = objection.or_else(|| self.precautions.refusal(record)) {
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
        let topic = &mut self.metadata.topics[sent.placement.topic];
        topic.delivered = (topic.delivered.0 + 1, topic.delivered.1 + size as u64);
        topic.isolated = topic.isolated.saturating_sub(1);
        let state = &mut topic.partitions[partition as usize];
        state.lane.handle_ack(size, self.now);
        state.last_acknowledged = state.last_acknowledged.max(Some(sent.ticket));
        let window = topic.window();
        while send_more
            && let Some((record, slot)) =
                topic.partitions[partition as usize].lane.poll_send(window, || self.now)
        {
            record.send(partition, |record| produce::<T>(topic, record, slot))?;
            if window < usize::MAX {
                self.metadata.transport.flush();
            }
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<(), Error> {
        if self.now - self.ticked < TICK {
            return Ok(());
        }
        self.ticked = self.now;
        let oldest = self.in_flight.iter().map(|(_, sent)| sent).min_by_key(|sent| sent.ticket);
        self.oldest = oldest.map(|&InFlight { ticket, placement, .. }| {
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
        self.metadata.refresh(self.now, late, &mut self.precautions.stalls)?;
        self.oldest.map_or(Ok(()), |oldest| self.ensure_worth_waiting(oldest))
    }
}

impl<T: Transport> Drop for Publisher<T> {
    fn drop(&mut self) {
        // Clones of the producer may live on, and must not deliver what a successor will resend.
        self.transport().purge(true);
    }
}

#[inline]
fn produce<T: Transport>(topic: &Topic<T::Topic>, record: Outgoing<'_>, slot: usize) -> Result<(), Error> {
    let handle = topic.handle.as_ref().ok_or_else(|| "the topic does not exist".to_owned());
    handle
        .and_then(|handle| T::produce(handle, record, slot))
        .map_err(|reason| Error::Delivery { topic: topic.name.clone(), reason })
}
