//! Compares the database with Kafka, event by event, and sends what is missing.
//!
//! ```text
//! log or table --route--+                        +--> sorted by key --> order, compaction, expiry
//!                       +--> sorted by id --> pairs
//! topics ---------------+                        +--> repeated, different
//! ```
//!
//! Both sides are cut down to digests and sorted on disk, so memory does not grow with their size.
//! What the relay has sent is read before Kafka is, so an event that counts as due has arrived or is
//! lost. Events are known by their number in the source, which is pinned and gives the same again
//! when they have to be named or sent.

mod compare;
mod expected;
mod keys;
mod matching;
mod report;
mod sorter;
mod summary;
pub(crate) mod topics;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use outboxd_base::{Error, Result};
use outboxd_checkpoint::Recovered;
use outboxd_decoder::Lsn;
use outboxd_engine::{Event, Position, Scratch};
use outboxd_kafka::blocking;
use outboxd_publisher::Precautions;
use outboxd_relay::Deployment;
use outboxd_router::printable;
use outboxd_source::Outbox;
use outboxd_source::Visit;
use outboxd_source::slot::SlotCopy;
pub use report::{Example, Finding, Report};
use tokio_util::sync::CancellationToken;

use self::expected::Expected;
use self::report::Findings;
use self::topics::Inspector;
use crate::past::hold::Holds;
use crate::past::range::Range;
use crate::past::request::{Bound, Selection, Span, id_of};
use crate::past::sender::Resender;
use crate::past::sent::Sent;
use crate::survey;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Default)]
pub struct Request {
    /// `None` is the whole window, or every row.
    pub from: Option<Bound>,
    pub from_table: bool,
    /// SQL that rows have to meet.
    pub condition: Option<String>,
    /// Empty is every topic.
    pub topics: Vec<String>,
}

/// Is told what is being counted, and how many there are so far.
pub type Progress<'a> = &'a dyn Fn(&'static str, u64);

/// A finished comparison. It pins its source until it is dropped.
pub struct Audit<'a> {
    deployment: &'a Deployment,
    request: &'a Request,
    range: Range,
    findings: Findings,
    has_pipeline: bool,
}

impl<'a> Audit<'a> {
    /// Writes nothing, to Postgres or to Kafka.
    pub async fn run(
        deployment: &'a Deployment,
        request: &'a Request,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let state = deployment.store().state_if_ready().await?;
        let continuity = if state.is_some() { survey::ensure_no_gap(deployment).await } else { Ok(()) };
        match &continuity {
            Err(Error::Gap(gap)) if request.from_table => tracing::warn!(
                reason = gap.reason,
                "the relay cannot go on until `outboxd recover`, so no event counts as in flight"
            ),
            _ => continuity.clone()?,
        }
        let span = Span { from: request.from, to: None, from_table: request.from_table };
        let mut range = Range::plan(deployment, &span).await?;
        request.condition.iter().for_each(|condition| range.narrow(condition));
        let inspector = Inspector::connect(deployment).await?;

        let relays_slot = match state.as_ref().filter(|_| range.is_table() && continuity.is_ok()) {
            Some(state) => Some(SlotCopy::take(&deployment.sql, &state.slot).await?),
            None => None,
        };
        range.pin(deployment).await?;
        let mut expected = Expected::default();
        if !range.is_table() {
            expected.positions.start = range.start.position.lsn.into();
            if request.from.is_none() {
                expected.findings.report.uncompared_recovery = add_recovered(deployment, &mut range).await?;
            }
        }
        expected.positions.end = match range.end() {
            Some(end) => end,
            None if relays_slot.is_some() => expected::visible_end(deployment).await?.into(),
            None => Lsn(u64::MAX).into(),
        };
        let sent = if state.is_some() { Some(Sent::load(deployment, &range).await?) } else { None };
        match (relays_slot, &sent) {
            (Some(copy), Some(sent)) => {
                let end = expected.positions.end.lsn;
                expected
                    .read_unsent(expected::backlog(deployment, &range, (copy, &sent.state), end).await?)
                    .await?;
                expected.read_unsent(expected::pending(deployment, &range, Outbox::is_polled).await?).await?;
            }
            // Before there is a pipeline, they are the rows that the present relay has not marked as sent.
            (_, None) => {
                expected.read_unsent(expected::pending(deployment, &range, Outbox::marks).await?).await?
            }
            (None, Some(_)) => {}
        }

        let selection = Selection { topics: request.topics.clone(), ..Selection::default() };
        let events = range.read(deployment).await?;
        expected
            .read(events, (&selection, sent.as_ref()), &inspector, &|count| progress("events read", count))
            .await?;
        let mut findings = compare(expected, !range.is_table(), inspector, progress).await?;
        findings.report.from = (!range.is_table()).then_some(range.start.position.lsn);
        let mut audit = Self { deployment, request, range, findings, has_pipeline: state.is_some() };
        audit.name_examples().await?;
        Ok(audit)
    }

    pub fn report(&self) -> &Report {
        &self.findings.report
    }

    /// How many events [`Self::repair`] would send.
    pub fn repairable(&self) -> u64 {
        self.findings.to_repair.len()
    }

    /// Sends the missing events. For a compacted topic it compares again under a hold first, since
    /// the relay may have sent a newer value meanwhile.
    pub async fn repair(&mut self, stop: &CancellationToken, progress: Progress<'_>) -> Result<()> {
        let (deployment, mut holds) = (self.deployment, Holds::unclaimed("a repair by `outboxd verify`"));
        let work = async {
            let mut held = std::collections::BTreeSet::new();
            while let Some(topic) = self.findings.to_hold.difference(&held).next() {
                if !self.has_pipeline {
                    return Err(Error::Failed(format!(
                        "topic {topic} is compacted, and only a pipeline of outboxd's can be kept from writing newer \
                         values during a repair; repair after the switch, or name other topics with --topic"
                    )));
                }
                let topics: Vec<_> = self.findings.to_hold.difference(&held).cloned().collect();
                holds.take(deployment, Some(topics.clone())).await?;
                held.extend(topics);
                *self = Self::run(deployment, self.request, progress).await?;
            }
            self.send_missing(progress).await
        };
        let outcome = stop.run_until_cancelled(work).await;
        let stopped = || Err(Error::Failed("the repair was interrupted; run it again".into()));
        let released = holds.release(deployment).await;
        outcome.unwrap_or_else(stopped).and(released)
    }

    async fn send_missing(&mut self, progress: Progress<'_>) -> Result<()> {
        let mut sender = Resender::connect(self.deployment, "repair", None, Precautions::default()).await?;
        let (missing, mut scratch, mut sent) = (&self.findings.to_repair, Scratch::default(), 0);
        let send = async |number, event: &Event<'_>| {
            if missing.contains(number)
                && let Ok(Some(record)) = event.route(&mut scratch)
            {
                let id = record.id;
                if let Some(reason) = sender.send(record, ()).await? {
                    return Err(Error::Failed(format!("event {} cannot be sent: {reason}", printable(id))));
                }
                sender.collect()?;
                sent += 1;
                progress("events sent", sent);
            }
            Ok(())
        };
        let outcome = read_again(self.deployment, &self.range, missing.max(), send).await;
        outcome.and(sender.settle().await)?;
        self.findings.report.repaired = sent;
        Ok(())
    }

    async fn name_examples(&mut self) -> Result<()> {
        let mut examples = std::mem::take(&mut self.findings.examples);
        let last = examples.values().flat_map(BTreeMap::keys).max().copied();
        let mut scratch = Scratch::default();
        let name = async |number, event: &Event<'_>| {
            for example in examples.values_mut().filter_map(|examples| examples.get_mut(&number)) {
                let Some(routed) = event.route(&mut scratch).transpose() else { continue };
                example.id = id_of(&routed).map(printable);
                example.position = event.place.position().map(|position| position.to_string());
                example.topic =
                    routed.map_or_else(|unroutable| unroutable.topic, |record| Some(record.topic.to_owned()));
            }
            Ok(())
        };
        read_again(self.deployment, &self.range, last, name).await?;
        self.findings.report.examples = examples.into_values().flat_map(BTreeMap::into_values).collect();
        Ok(())
    }
}

/// How many keys of these compacted topics would lose a newer value to a replay of the pinned rows.
pub(crate) async fn keys_in_doubt(
    deployment: &Deployment,
    range: &Range,
    selection: &Selection,
    compacted: &[String],
) -> Result<u64> {
    let topics = if selection.to_topic.is_some() { &selection.topics } else { compacted };
    let selection = Selection { topics: topics.to_vec(), ..selection.clone() };
    let (inspector, sent) = (Inspector::connect(deployment).await?, Sent::load(deployment, range).await?);
    let mut expected = Expected::default();
    expected.positions.end = Position::from(Lsn(u64::MAX));
    expected.read(range.read(deployment).await?, (&selection, Some(&sent)), &inspector, &|_| {}).await?;
    Ok(compare(expected, false, inspector, &|_, _| {}).await?.keys_in_doubt)
}

async fn compare(
    expected: Expected,
    ordered: bool,
    inspector: Inspector,
    progress: Progress<'_>,
) -> Result<Findings> {
    let records = Arc::new(AtomicU64::new(0));
    let counter = records.clone();
    let mut work =
        std::pin::pin!(blocking(move || compare::compare(expected, ordered, &inspector, &counter)));
    loop {
        match tokio::time::timeout(PROGRESS_INTERVAL, &mut work).await {
            Ok(findings) => return findings,
            Err(_) => progress("records read", records.load(Ordering::Relaxed)),
        }
    }
}

/// Begins the range with the events of the last recovery, if the window starts with them. If it has lost them
/// sooner than `replay.window` would suggest, this returns the time of that recovery.
async fn add_recovered(deployment: &Deployment, range: &mut Range) -> Result<Option<Timestamp>> {
    let Some(Recovered { at, position, kept }) = deployment.store().column("recovery").await? else {
        return Ok(None);
    };
    if let Some(rows) = kept.filter(|_| range.start.position.lsn == position) {
        range.begin_with(rows);
        return Ok(None);
    }
    let age = deployment.now().await?.duration_since(at).unsigned_abs();
    Ok((range.start.position.lsn >= position && age < deployment.config.replay.window).then_some(at))
}

/// Visits the pinned source's events, with their numbers, up to `last`.
async fn read_again(
    deployment: &Deployment,
    range: &Range,
    last: Option<u64>,
    mut visit: impl AsyncFnMut(u64, &Event<'_>) -> Result<()>,
) -> Result<()> {
    let Some(last) = last else { return Ok(()) };
    let mut next = 0;
    let visit_numbered = async |event: Event<'_>| {
        visit(next, &event).await?;
        next += 1;
        Ok(if next > last { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    };
    range.read(deployment).await?.try_for_each(visit_numbered).await.map(drop)
}
