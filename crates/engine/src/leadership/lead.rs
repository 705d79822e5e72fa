//! Leading: the backfill, then the stream, until something ends the term.

use std::sync::Arc;
use std::time::Duration;

use outboxd_base::{Error, Result, Runtime};

use super::{Carryover, Engine, Reservation, Session};
use crate::alarms::Alarm;
use crate::exactly_once::Notes;
use crate::pipeline::{Dispatcher, End, Parking, Pipeline, Receipts, Rounds};
use crate::sweep::{self, Gated, Merged, Signals};
use crate::transactions::Transactions;
use crate::waits::Waits;
use crate::watchdog::{Abort, Watchdog};
use crate::writer::CheckpointWriter;
use crate::{Database, Host, LeaderStore, Log, Role, Sender, State, Term, Write};

const SALVAGE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long one request to Postgres or Kafka may take before the leader lets another try.
const FIRST_PATIENCE: Duration = Duration::from_secs(60);

impl<H: Host> Engine<H> {
    /// Publishes until the relay is told to stop, or has to start afresh.
    pub(super) async fn lead(
        &self,
        session: Session<H>,
        carryover: &mut Carryover,
        reservation: &mut Option<Reservation<H>>,
    ) -> Result<()> {
        let waits = Waits::new(H::Runtime::now);
        let watchdog = Watchdog::<H> {
            waits: waits.clone(),
            alarms: self.metrics.alarms.clone(),
            links: session.term.links.clone(),
            patience: FIRST_PATIENCE * (1 << carryover.overruns.min(10)),
        };
        let abort = tokio::select! {
            biased;
            abort = H::Runtime::spawn(watchdog.run(Alarm::stored(&session.term.state))) => abort,
            outcome = self.work(session, carryover, reservation, waits) => return outcome,
        };
        match abort {
            Abort::Failed(error) => Err(error),
            Abort::NoProgress(wait) => {
                carryover.overruns += 1;
                Err(Error::Transient(format!("giving up the slot, having made no progress: {wait}")))
            }
        }
    }

    async fn work(
        &self,
        session: Session<H>,
        carryover: &mut Carryover,
        reservation: &mut Option<Reservation<H>>,
        waits: Waits,
    ) -> Result<()> {
        let Session { term, mut producer, follows_itself, receipts } = session;
        let Term { state, system, mut store, links, log, mut backfill, chunks, sweeper, .. } = term;
        let signals = Arc::new(Signals::default());
        let mut log = Gated::new(Merged::new(log, chunks, state.progress.position), signals.clone());
        let (mut transactions, mut committed) =
            (Transactions::new(&self.host, &state, follows_itself, carryover.fence_failures), None);
        if self.settings.exactly_once {
            producer = transactions.fence().await?;
            let (notes, last) = Notes::begin(&producer, &store, &state, &system).await?;
            (transactions.are_in_use, transactions.notes) = (true, Some(notes));
            committed = last.filter(|last| Some(last.term) != carryover.distrusted_term);
        } else if transactions.id.is_some() && transactions.fence().await.is_ok() {
            // The last leader may have left a transaction open, which would hold up consumers.
            transactions.id = None;
        }
        let mut start = state.progress;
        start.parked = committed.as_ref().map_or(start.parked, |committed| committed.parked_through);
        let sender = Sender::new(
            producer,
            std::mem::take(&mut carryover.precautions),
            store.topics(None).await?,
            start,
        );
        store.start_chores(&state, &system, &self.metrics).await?;
        self.metrics.backfill_total.set(state.backfill_total as i64);

        let mut writer = CheckpointWriter::new(store, waits.clone(), self.metrics.clone());
        let parked = writer.load_parked(start.parked).await?;
        if transactions.id != state.transactional_id {
            writer.write(Write::TransactionalId(transactions.id.clone())).await?;
        }
        let mut pipeline = Pipeline {
            dispatcher: Dispatcher::new(sender, self.settings, self.metrics.clone(), self.tracer.clone()),
            // A replay that holds topics counts on the leader to go by the stored position alone.
            receipts: if parked.topic_holds.is_empty() { receipts } else { Receipts::default() },
            parking: Parking::new(parked, self.settings, H::Runtime::now()),
            transactions,
            rounds: Rounds::new(writer, links, signals),
            last_event: None,
            next_publication_at: None,
            waits,
            metrics: &self.metrics,
            stop: &self.stop,
        };
        if let Some(committed) = committed
            && let term = committed.term
            && !pipeline.catch_up(committed, &mut backfill, &mut log).await?
        {
            carryover.distrusted_term = Some(term);
            return Err(Error::Transient(
                "Kafka holds events that this database's log does not, as after a restore; resuming from the checkpoint".into(),
            ));
        }

        self.metrics.set_role(Role::Leader);
        carryover.has_worked = true;
        let outcome = self.publish(&mut pipeline, backfill, &mut log, sweeper, &state).await;
        *reservation = match outcome {
            // The first failure is the one to report.
            Err(_) => H::Runtime::timeout(SALVAGE_TIMEOUT, self.salvage(&mut pipeline)).await.flatten(),
            Ok(End::Exhausted) => {
                tracing::info!("returning to the stream");
                let locked = H::Runtime::timeout(SALVAGE_TIMEOUT, self.lock()).await.flatten();
                locked.map(|database| (database, Receipts::default()))
            }
            Ok(End::Stopping | End::NextPublication) => None,
        };
        let sent = pipeline.last_event.map(|event| (system.history.current(), event.commit_lsn));
        carryover.fence_failures = pipeline.transactions.failures;
        carryover.sent = sent.or(carryover.sent);
        carryover.precautions = std::mem::take(pipeline.dispatcher.sender.publisher.precautions());
        drop(pipeline);
        log.merged.log.close().await;
        outcome.map(drop)
    }

    async fn publish(
        &self,
        pipeline: &mut Pipeline<'_, H>,
        mut backfill: H::Backfill,
        log: &mut Gated<H::Log, H::Chunks>,
        sweeper: Option<H::Sweeper>,
        state: &State,
    ) -> Result<End> {
        if self.settings.exactly_once {
            // This term's notes count only once it has stored a checkpoint.
            pipeline.settle().await?;
        }
        let mut end = End::Exhausted;
        if state.backfill_left() > 0 {
            tracing::info!(done = state.progress.backfill, total = state.backfill_total, "backfilling");
            end = pipeline.run(&mut backfill).await?;
        }
        drop(backfill);
        if end == End::Exhausted {
            tracing::info!(slot = state.slot, position = %state.progress.position.lsn, "streaming");
            log.merged.log.allow_slices();
            let signals = pipeline.rounds.signals.clone();
            let _sweep = sweeper.map(|sweeper| H::Runtime::spawn(sweep::run::<H::Runtime>(sweeper, signals)));
            end = pipeline.run(log).await?;
        }
        pipeline.settle().await?;
        if end == End::NextPublication {
            pipeline.write(Write::SwitchPublication).await?;
            tracing::info!("moved to the relay's own publication");
        }
        Ok(end)
    }

    async fn salvage(&self, pipeline: &mut Pipeline<'_, H>) -> Option<Reservation<H>> {
        pipeline.abandon().await.ok()?;
        // The lock comes first, so that the checkpoint which the salvage stores proves that we led until then.
        let is_topics_fault = pipeline.dispatcher.sender.publisher.is_topics_fault();
        let locked = if is_topics_fault { self.lock().await } else { None };
        locked.zip(pipeline.salvage().await.ok())
    }

    /// A connection that holds the set-up lock, so that no standby takes the slot once it is free.
    async fn lock(&self) -> Option<H::Database> {
        let database = self.host.connect().await.ok()?;
        database.try_lock().await.ok()?.then_some(database)
    }
}
