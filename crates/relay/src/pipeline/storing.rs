//! Acknowledge, store, confirm. This is the only place where a position goes back to Postgres.

use std::time::{Duration, Instant};

use outboxd_checkpoint::{Ledger, Progress};
use tokio_util::task::AbortOnDropHandle;

use super::{Effect, Entry, MAX_WEIGHT, Pipeline, Receipts};
use crate::alarms::Cause;
use crate::keeper::Orders;
use crate::metrics::{Metrics, micros_between, unix_micros};
use crate::parking::{TopicHold, Verdict};
use crate::transactions::{BACKLOG_TRANSACTION, Transactions};
use crate::{Error, Result};

/// How often the guards and orders are read when there is nothing to store.
const IDLE_ROUND: Duration = Duration::from_secs(1);
/// Heavier batches are stored without waiting for the cadence.
const FULL_BATCH: usize = MAX_WEIGHT / 8;

/// The keeper's work in progress. It runs beside the pipeline, so no event waits for Postgres.
pub(super) struct Round {
    task: AbortOnDropHandle<Result<Orders>>,
    checkpoint: Option<Progress>,
    weight: usize,
    changes_parked: bool,
}

impl Pipeline {
    /// Does whatever is due between two bursts of events.
    pub(super) async fn turn(&mut self, behind: bool) -> Result<()> {
        self.collect()?;
        if self.round.as_ref().is_some_and(|round| round.task.is_finished()) {
            self.finish_round().await?;
        }
        let no_more_soon = !behind || !self.has_room();
        if no_more_soon {
            self.dispatcher.publisher.hurry();
        }
        if let Some(age) = self.transaction_age() {
            let stalled = self.dispatcher.publisher.is_empty() && !self.has_room();
            if behind && age < BACKLOG_TRANSACTION && !stalled {
                return Ok(());
            }
            self.commit_transaction().await?;
        }
        // A pass stores a checkpoint before each page, and waits for any other to end.
        if self.round.is_none() && self.pass.is_none() {
            let (now, lsn) = (Instant::now(), self.ledger.safe().position.lsn);
            if self.batch.weight >= FULL_BATCH || self.cadence.poll_store(lsn, self.batch.events > 0, now) {
                self.start_round(true);
            } else if now - self.last_round >= IDLE_ROUND {
                self.start_round(false);
            }
        }
        Ok(())
    }

    /// Waits for Kafka or the keeper, or a moment. Cancel safe.
    pub(super) async fn activity(&mut self) -> Result<()> {
        let Some(round) = &mut self.round else {
            self.dispatcher.publisher.activity().await;
            return Ok(());
        };
        tokio::select! {
            () = self.dispatcher.publisher.activity() => Ok(()),
            outcome = &mut round.task => self.handle_round(outcome),
        }
    }

    /// Waits until every event taken so far is acknowledged, stored and confirmed.
    pub(crate) async fn settle(&mut self) -> Result<()> {
        self.await_acknowledgements().await?;
        self.commit_transaction().await?;
        self.store_now().await
    }

    /// After a failure, stores what Kafka did acknowledge, so that less is repeated. Returns what it
    /// acknowledged beyond that.
    pub(crate) async fn salvage(&mut self) -> Result<Receipts> {
        self.feedback.ensure_held()?;
        let (ledger, metrics) = (&mut self.ledger, &self.metrics);
        self.dispatcher.publisher.abandon(|ticket| acknowledge(ledger, metrics, ticket, unix_micros())).await;
        let mut receipts = Receipts::default();
        if self.transaction_age().is_some() {
            return Ok(receipts);
        }
        self.gather();
        self.store_now().await?;
        if self.dispatcher.publisher.acknowledged_in_order() {
            let mut before = self.ledger.safe();
            for (progress, is_acknowledged, entry) in self.ledger.entries() {
                match entry.effect {
                    // A parked event will be sent again, and so must the later events of its key.
                    Some(Effect::Verdict(..)) => return Ok(Receipts::default()),
                    Some(Effect::Mark(_)) | None if is_acknowledged => receipts.add(before, progress),
                    _ => {}
                }
                before = progress;
            }
        }
        Ok(receipts)
    }

    fn transaction_age(&self) -> Option<Duration> {
        self.transactions.as_ref().and_then(Transactions::open_for)
    }

    pub(crate) async fn switch_publication(&mut self) -> Result<()> {
        self.keeper.lock().await.switch_publication().await
    }

    async fn await_acknowledgements(&mut self) -> Result<()> {
        self.collect()?;
        while !self.dispatcher.publisher.is_empty() {
            self.dispatcher.publisher.hurry();
            self.activity().await?;
            self.collect()?;
        }
        Ok(())
    }

    /// Takes in Kafka's answers.
    fn collect(&mut self) -> Result<()> {
        self.feedback.ensure_held()?;
        let (ledger, metrics, now) = (&mut self.ledger, &self.metrics, unix_micros());
        self.dispatcher.publisher.poll(|ticket| acknowledge(ledger, metrics, ticket, now))?;
        self.waits.handle_turn(self.dispatcher.publisher.oldest());
        self.gather();
        Ok(())
    }

    /// Moves the acknowledged prefix from the ledger to the next batch.
    pub(super) fn gather(&mut self) {
        while let Some(entry) = self.ledger.poll_safe() {
            self.batch.events += 1;
            let Some(effect) = entry.effect else { continue };
            self.batch.weight += effect.weight();
            match effect {
                Effect::Mark(mark) => self.batch.marks.push(mark),
                Effect::Park(parked) => self.batch.parked.push(*parked),
                Effect::Verdict(seq, verdict) => self.batch.verdicts.push((seq, verdict)),
            }
        }
        self.metrics.set_oldest_unsent(self.ledger.oldest().and_then(|entry| entry.committed_at));
    }

    /// Where records go in transactions, makes those sent so far visible. Until then they do not count as acknowledged.
    async fn commit_transaction(&mut self) -> Result<()> {
        if self.transaction_age().is_none() {
            return Ok(());
        }
        self.await_acknowledgements().await?;
        // The position in Kafka passes the parked events, so they have to be durable first.
        if self.round.as_ref().is_some_and(|round| round.changes_parked) {
            self.finish_round().await?;
        }
        if !self.batch.parked.is_empty() {
            self.keeper.lock().await.park(std::mem::take(&mut self.batch.parked)).await?;
            self.batch.has_parked_ahead = true;
        }
        let released = self.batch.verdicts.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Released));
        if let Some(transactions) = &mut self.transactions {
            transactions
                .commit(self.ledger.safe(), self.last_event, released.map(|(seq, _)| *seq).collect())
                .await?;
        }
        self.dispatcher.publisher.settled();
        Ok(())
    }

    async fn store_now(&mut self) -> Result<()> {
        self.finish_round().await?;
        self.start_round(true);
        self.finish_round().await
    }

    fn start_round(&mut self, store: bool) {
        let checkpoint = store.then(|| (self.ledger.safe(), std::mem::take(&mut self.batch)));
        let (keeper, is_last) = (self.keeper.clone(), self.stop.is_cancelled());
        if store {
            self.dispatcher.publisher.settled();
        }
        let sightings = self.dispatcher.publisher.take_sightings();
        self.last_round = Instant::now();
        self.round = Some(Round {
            checkpoint: checkpoint.as_ref().map(|(progress, _)| *progress),
            weight: checkpoint.as_ref().map_or(0, |(_, batch)| batch.weight),
            changes_parked: checkpoint.as_ref().is_some_and(|(_, batch)| {
                batch.has_parked_ahead || !batch.parked.is_empty() || !batch.verdicts.is_empty()
            }),
            task: AbortOnDropHandle::new(tokio::spawn(async move {
                keeper.lock().await.round(checkpoint, sightings, is_last).await
            })),
        });
    }

    async fn finish_round(&mut self) -> Result<()> {
        let Some(round) = &mut self.round else { return Ok(()) };
        let outcome = (&mut round.task).await;
        self.handle_round(outcome)
    }

    fn handle_round(&mut self, outcome: Result<Result<Orders>, tokio::task::JoinError>) -> Result<()> {
        let Some(round) = self.round.take() else { return Ok(()) };
        let orders =
            outcome.map_err(|error| Error::Failed(format!("storing a checkpoint failed: {error}")))??;
        if let Some(progress) = round.checkpoint {
            self.feedback.confirm(progress.position.lsn);
            self.metrics.backfill_done.set(progress.backfill as i64);
        }
        self.weight -= round.weight;
        if round.changes_parked {
            self.dispatcher.publisher.precautions().pardon();
        }
        let has_ended = |hold: &TopicHold| orders.topic_holds.iter().all(|kept| kept.seq != hold.seq);
        if self.lot.topic_holds.iter().any(has_ended) {
            // A held topic may have been recreated, with another number of partitions.
            self.dispatcher.publisher.doubt_topics();
            self.pass_is_due = true;
        }
        for (topic, is_protected) in orders.protected_topics {
            self.dispatcher.publisher.protect(topic, is_protected);
        }
        self.pass_is_due |= orders.parked_requests && self.pass.is_none();
        self.lot.topic_holds = orders.topic_holds;
        self.next_publication_at = orders.next_publication_at;
        self.report();
        Ok(())
    }

    fn report(&mut self) {
        for (topic, events, bytes) in self.dispatcher.publisher.take_delivered() {
            self.metrics.count_delivered(topic, events, bytes);
        }
        self.sum_up_refusals();
        self.metrics
            .alarms
            .set_all(Cause::Partition, self.dispatcher.grace.outages(&self.dispatcher.publisher));
        self.metrics.parked_events.set(self.lot.events as i64);
        self.metrics.parked_bytes.set(self.lot.bytes as i64);
        let full = self.lot.is_full(&self.config.parking).then(|| {
            format!(
                "the relay has stopped advancing: {} events ({} bytes) are parked, which reaches parking.max_events \
                 or parking.max_size; see `outboxd parked list`",
                self.lot.events, self.lot.bytes
            )
        });
        if self.metrics.set_trouble(full.clone())
            && let Some(trouble) = full
        {
            tracing::error!("{trouble}");
        }
    }
}

#[inline]
fn acknowledge(ledger: &mut Ledger<Entry>, metrics: &Metrics, ticket: u64, now: i64) {
    if let Some(entry) = ledger.acknowledge(ticket) {
        entry.span = None;
        if let Some(committed_at) = entry.committed_at {
            metrics.latency.observe(micros_between(committed_at, now).as_secs_f64());
        }
    }
}
