//! Acknowledge, commit, store, confirm: each step waits for the one before it.

use std::time::Duration;

use futures_util::FutureExt;
use outboxd_base::{Result, Runtime};
use outboxd_decoder::Lsn;
use outboxd_publisher::Transactional;

use super::rounds::Finished;
use super::{Pipeline, Receipts};
use crate::alarms::Cause;
use crate::parking::{Disposition, TopicHold};
use crate::{Host, Links, Sender, Write};

/// How long a transaction gathers a backlog's records. When caught up, each commits at once.
const BACKLOG_TRANSACTION: Duration = Duration::from_millis(500);

impl<H: Host> Pipeline<'_, H> {
    /// Does whatever is due between two bursts of events.
    pub(super) async fn turn(&mut self, is_behind: bool) -> Result<()> {
        self.collect()?;
        self.finish_round().now_or_never().transpose()?;
        let publisher = &self.dispatcher.sender.publisher;
        if !is_behind || !self.has_room() {
            publisher.flush();
        }
        if let Some(opened_at) = self.transactions.opened_at {
            let is_stalled = publisher.is_empty() && !self.has_room();
            if is_behind && H::Runtime::now() - opened_at < BACKLOG_TRANSACTION && !is_stalled {
                return Ok(());
            }
            self.commit_transaction().await?;
        }
        let ledger = &self.dispatcher.sender.ledger;
        let safe = ledger.safe().position.lsn;
        let log_end = (ledger.is_empty() && !is_behind && self.has_room()).then_some(safe);
        // A scan stores a checkpoint before each page, and waits for any other round to end.
        if self.rounds.running().is_none()
            && self.parking.scan.is_none()
            && let Some(should_store) = self.rounds.poll_due(safe, log_end, &self.dispatcher.effects)
        {
            self.start_round(should_store, log_end);
        }
        Ok(())
    }

    /// Waits for Kafka, the round under way, the sweep or a moment. Cancel safe.
    pub(super) async fn activity(&mut self) -> Result<()> {
        let signals = self.rounds.signals.clone();
        tokio::select! {
            biased;
            Some(finished) = self.rounds.finish() => self.handle_round(finished?),
            () = self.dispatcher.sender.publisher.activity() => {}
            () = signals.changed() => {}
        }
        Ok(())
    }

    /// Waits until every event taken so far is acknowledged, stored and confirmed.
    pub(crate) async fn settle(&mut self) -> Result<()> {
        self.await_acknowledgements().await?;
        self.commit_transaction().await?;
        self.store_now().await
    }

    /// After a failure, stops sending and takes in Kafka's last answers. They may be the first to show its cause.
    pub(crate) async fn abandon(&mut self) -> Result<()> {
        self.rounds.links.ensure_held()?;
        self.dispatcher.abandon().await;
        Ok(())
    }

    /// After [`Self::abandon`], stores what Kafka did acknowledge, so that less is repeated. Returns what it
    /// acknowledged beyond that.
    pub(crate) async fn salvage(&mut self) -> Result<Receipts> {
        self.rounds.links.ensure_held()?;
        if self.transactions.opened_at.is_some() {
            return self.finish_round().await.map(|()| Receipts::default());
        }
        self.dispatcher.gather();
        self.store_now().await?;
        Ok(self.dispatcher.receipts())
    }

    async fn await_acknowledgements(&mut self) -> Result<()> {
        self.collect()?;
        while !self.dispatcher.sender.publisher.is_empty() {
            self.dispatcher.sender.publisher.flush();
            self.activity().await?;
            self.collect()?;
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        self.rounds.links.ensure_held()?;
        self.dispatcher.collect()?;
        self.waits.handle_turn(self.dispatcher.sender.publisher.oldest());
        Ok(())
    }

    /// Where records go in transactions, makes those sent so far visible. Until then no checkpoint may pass them.
    async fn commit_transaction(&mut self) -> Result<()> {
        if self.transactions.opened_at.is_none() {
            return Ok(());
        }
        self.await_acknowledgements().await?;
        // The position in Kafka passes the parked events, so they have to be durable first.
        if self.rounds.running().is_some_and(|round| round.changes_parked) {
            self.finish_round().await?;
        }
        let parked = std::mem::take(&mut self.dispatcher.effects.batch.parked);
        if !parked.is_empty() {
            self.dispatcher.sender.publisher.precautions().forget_refusals();
            self.write(Write::Park(parked)).await?;
        }
        let Sender { publisher, ledger } = &mut self.dispatcher.sender;
        let note = self.transactions.notes.as_ref().map(|notes| {
            let dispositions = self.dispatcher.effects.batch.dispositions.iter();
            let released = dispositions.filter(|(_, it)| matches!(it, Disposition::Released));
            notes.write(ledger.safe(), self.last_event, released.map(|(seq, _)| *seq).collect())
        });
        publisher.transport().commit(note).await?;
        self.transactions.opened_at = None;
        // Without a note, a restart sends these records again until a checkpoint has passed them.
        if self.transactions.notes.is_some() {
            publisher.handle_durable();
        }
        Ok(())
    }

    async fn store_now(&mut self) -> Result<()> {
        self.finish_round().await?;
        self.start_round(true, None);
        self.finish_round().await
    }

    /// `log_end` is known if the leader has caught up.
    fn start_round(&mut self, should_store: bool, log_end: Option<Lsn>) {
        self.metrics.changes.inc_by((!self.rounds.polling.is_still(log_end)).into());
        self.rounds.polling.handle_look(log_end, H::Runtime::now());
        let Sender { publisher, ledger } = &mut self.dispatcher.sender;
        let checkpoint = should_store.then(|| {
            let batch = std::mem::take(&mut self.dispatcher.effects.batch);
            if batch.changes_parked {
                publisher.precautions().forget_refusals();
            }
            publisher.handle_durable();
            (ledger.safe(), batch)
        });
        self.rounds.start(checkpoint, publisher.take_topic_updates(), self.stop.is_cancelled());
    }

    async fn finish_round(&mut self) -> Result<()> {
        self.rounds.finish().await.map_or(Ok(()), |finished| finished.map(|it| self.handle_round(it)))
    }

    fn handle_round(&mut self, (stored, requests, protections): Finished) {
        let (publisher, parking) = (&mut self.dispatcher.sender.publisher, &mut self.parking);
        self.dispatcher.effects.handle_stored(stored.weight);
        let has_ended = |hold: &TopicHold| requests.topic_holds.iter().all(|kept| kept.seq != hold.seq);
        if parking.index.topic_holds.iter().any(has_ended) {
            // A held topic may have been recreated, with another number of partitions.
            publisher.invalidate_topics();
            parking.scan_is_due = true;
        }
        protections.into_iter().for_each(|(topic, is_protected)| publisher.protect(topic, is_protected));
        parking.scan_is_due |= requests.on_parked && parking.scan.is_none();
        parking.index.topic_holds = requests.topic_holds;
        self.next_publication_at = requests.next_publication_at;

        stored.progress.inspect(|progress| _ = self.metrics.backfill_done.set(progress.backfill as i64));
        for (topic, events, bytes) in publisher.take_delivered() {
            self.metrics.count_delivered(topic, events, bytes);
        }
        self.metrics.alarms.set_all(Cause::Partition, self.dispatcher.grace.outages(publisher));
        parking.report(self.metrics, H::Runtime::now());
    }
}
