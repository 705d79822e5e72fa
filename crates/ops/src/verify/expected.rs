//! The database's side: routes each event, and notes what Kafka should hold.

use std::ops::Range as Between;
use std::time::Duration;

use foldhash::HashMap;
use outboxd_base::{Error, Result, poll_until};
use outboxd_checkpoint::{Sample, Start};
use outboxd_decoder::Lsn;
use outboxd_engine::{Event, Place, Position, Scratch, State};
use outboxd_relay::Deployment;
use outboxd_router::{Record, printable};
use outboxd_source::slot::{self, SlotCopy};
use outboxd_source::{Outbox, Visit};

use super::report::{Example, Finding, Findings};
use super::sorter::Sorter;
use super::summary::{ANY_PARTITION, Kind, Summary, digest};
use super::topics::{Inspector, Topic};
use crate::past::events::{Events, Limits, Reader};
use crate::past::range::Range;
use crate::past::request::Selection;
use crate::past::sent::{Sent, Withheld};

/// Postgres flushes an asynchronous commit within three times `wal_writer_delay`.
const FLUSH_WAIT: Duration = Duration::from_secs(1);
/// How far the database's clock may be ahead of the one that stamps the records.
const CLOCK_SKEW_MS: i64 = 24 * 3_600_000;

#[derive(Default)]
pub(super) struct Expected {
    pub(super) summaries: Sorter,
    pub(super) topics: Vec<Topic>,
    indexes: HashMap<String, u32>,
    pub(super) findings: Findings,
    /// A record whose position lies outside is none of these events'.
    pub(super) positions: Between<Position>,
    /// No record of these events has a timestamp before this.
    pub(super) since: Option<i64>,
}

impl Expected {
    /// `sent` is `None` without a pipeline, and then every event is due.
    pub(super) async fn read(
        &mut self,
        mut events: Events,
        (selection, sent): (&Selection, Option<&Sent>),
        inspector: &Inspector,
        progress: &dyn Fn(u64),
    ) -> Result<()> {
        let (mut scratch, mut numbers) = (Scratch::default(), 0..);
        let (mut first, mut is_stamped, mut has_rows) = (None, false, false);
        let reads_log = matches!(events.reader, Reader::Log { .. });
        let note = async |event: Event<'_>| {
            let (number, origin) = (numbers.next().unwrap_or_default(), event.place.origin());
            first = first.or(origin.copied());
            has_rows |= origin.is_none();
            let Some(routed) = selection.route(&event, &mut scratch) else { return Ok(()) };
            self.findings.report.events += 1;
            let is_recovered = origin.is_none() && reads_log;
            self.findings.report.recovered += u64::from(is_recovered);
            let is_ahead = sent.is_some_and(|sent| match event.place {
                Place::Log { origin, .. } => Position::before(&origin) >= sent.until(),
                Place::Table { row } => is_recovered && row >= sent.state.progress.backfill,
            });
            let kind = match sent.and_then(|sent| sent.withheld(&event, &routed)) {
                Some(Withheld::Parked) => Kind::Parked,
                Some(Withheld::Dropped) => Kind::Dropped,
                None if is_ahead => Kind::InFlight,
                None => Kind::Due,
            };
            match routed {
                Ok(record) => {
                    is_stamped |= record.timestamp.is_some();
                    let topic = match self.indexes.get(record.topic) {
                        Some(index) => *index,
                        None => Box::pin(self.meet(record.topic, inspector)).await?,
                    };
                    let summary = self.summary(&record, topic, kind, number);
                    self.summaries.push(summary)?;
                }
                Err(unroutable) if kind == Kind::Due => {
                    let reason = Some(printable(&unroutable.reason));
                    self.findings.note(number, Example::new(Finding::Unroutable, None, reason));
                }
                Err(_) => self.findings.report.excuse(kind),
            }
            if number % 4096 == 0 {
                progress(self.findings.report.events);
            }
            Ok(())
        };
        events.for_each(note).await?;
        if let Some(first) = first {
            self.positions.start = Position::before(&first);
            self.since =
                (!is_stamped && !has_rows).then(|| (first.committed_at / 1000 - CLOCK_SKEW_MS).max(0));
        }
        Ok(())
    }

    /// Notes that these events are in flight.
    pub(super) async fn read_unsent(&mut self, mut events: Events) -> Result<()> {
        let mut scratch = Scratch::default();
        let note = async |event: Event<'_>| match event.route(&mut scratch) {
            Ok(Some(record)) => self.summaries.push(Summary {
                id: digest(Some(record.id)),
                kind: Kind::Unsent,
                ..Summary::default()
            }),
            _ => Ok(()),
        };
        events.for_each(note).await
    }

    async fn meet(&mut self, topic: &str, inspector: &Inspector) -> Result<u32> {
        self.topics.push(inspector.describe(topic).await?);
        Ok(*self.indexes.entry(topic.to_owned()).or_insert(self.topics.len() as u32 - 1))
    }

    #[inline]
    fn summary(&self, record: &Record<'_>, topic: u32, kind: Kind, number: u64) -> Summary {
        let partitions = self.topics[topic as usize].partitions;
        let partition = record.partition.or_else(|| record.partitioner.partition(record.key, partitions));
        Summary {
            id: digest(Some(record.id)),
            value: digest(record.value),
            key: digest(record.key),
            topic,
            kind,
            order: number,
            partition: partition.unwrap_or(ANY_PARTITION),
            overdue: false,
        }
    }
}

/// A position past every commit that is visible now.
pub(super) async fn visible_end(deployment: &Deployment) -> Result<Lsn> {
    let inserted = Sample::take(&deployment.sql).await?.lsn;
    poll_until(FLUSH_WAIT, async || Ok((slot::log_end(&deployment.sql).await? >= inserted).then_some(())))
        .await?;
    slot::log_end(&deployment.sql).await
}

/// The events between the relay's position and `end`. Rows carry no position, so only these tell
/// which of them the relay has yet to send. Take `copy` of the relay's slot before loading `state`.
pub(super) async fn backlog(
    deployment: &Deployment,
    range: &Range,
    (copy, state): (SlotCopy, &State),
    end: Lsn,
) -> Result<Events> {
    if state.backfill_left() > 0 {
        return Err(Error::Failed(format!(
            "the relay is still publishing rows from the table ({} of {} are done); verify after that",
            state.progress.backfill, state.backfill_total
        )));
    }
    let limits = Limits { start: Start::at(state.progress.position), end: end.into(), until: None };
    Events::of_log(deployment, state, &range.outboxes, copy, limits).await
}

/// The pending rows of the outboxes in which those are sure to be sent.
pub(super) async fn pending(
    deployment: &Deployment,
    range: &Range,
    will_be_sent: fn(&Outbox) -> bool,
) -> Result<Events> {
    let is_pending = |outbox: &Outbox| outbox.config.pending.clone().filter(|_| will_be_sent(outbox));
    range.read_where(deployment, |outbox| is_pending(outbox).unwrap_or("false".into())).await
}
