//! Leading: the backfill, then the stream, until something ends the term.

use std::time::Duration;

use outboxd_checkpoint::State;
use outboxd_config::Delivery;
use outboxd_connect::Sql;
use outboxd_publisher::{Cluster, Publisher};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::watchdog::{Verdict, Watchdog};
use super::{Memory, Reservation, Session};
use crate::backfill::Backfill;
use crate::exactly_once::Notes;
use crate::guard::Fingerprint;
use crate::keeper::Keeper;
use crate::metrics::Role;
use crate::pipeline::{End, Parts, Pipeline};
use crate::transactions::Fence;
use crate::waits::Waits;
use crate::{Error, Feed, Relay, Result, housekeeping, topics};

const SALVAGE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long one request to Postgres or Kafka may take before the leader lets another try.
const FIRST_PATIENCE: Duration = Duration::from_secs(60);

impl Session {
    /// Publishes until the relay is told to stop, or has to start afresh.
    pub(crate) async fn lead(self, relay: &Relay, cluster: &Cluster, memory: &mut Memory) -> Result<()> {
        let (waits, catalog) = (Waits::new(), self.deployment.duplicate().await?.sql);
        let watchdog = Watchdog {
            waits: waits.clone(),
            alarms: relay.metrics.alarms.clone(),
            lease: self.lease.clone(),
            application_name: self.deployment.application_name(),
            store: self.deployment.sql.link().clone(),
            catalog: catalog.link().clone(),
            log: self.stream.feedback(),
            patience: FIRST_PATIENCE * (1 << memory.overruns.min(10)),
        };
        let watchdog = AbortOnDropHandle::new(tokio::spawn(watchdog.run(self.state.alarms.clone())));
        let verdict = tokio::select! {
            outcome = self.work(relay, cluster, memory, waits, catalog) => return outcome,
            verdict = watchdog => verdict.map_err(|error| Error::Failed(format!("the watchdog failed: {error}")))?,
        };
        match verdict {
            Verdict::Failed(error) => Err(error),
            Verdict::NoProgress(wait) => {
                memory.overruns += 1;
                Err(Error::Transient(format!("giving up the slot, having made no progress: {wait}")))
            }
        }
    }

    async fn work(
        self,
        relay: &Relay,
        cluster: &Cluster,
        memory: &mut Memory,
        waits: Waits,
        catalog: Sql,
    ) -> Result<()> {
        let Self {
            deployment,
            outboxes,
            mut producer,
            stream,
            system,
            state,
            lease,
            follows_itself,
            receipts,
        } = self;
        let mut fence = Fence::new(cluster, &deployment.name, &state, follows_itself);
        let (mut transactions, mut committed) = (None, None);
        if relay.config.delivery == Delivery::ExactlyOnce {
            let mut begun;
            (producer, begun) = fence.begin().await?;
            let (notes, last) = Notes::begin(&begun.kafka, &deployment, &state, &lease, &system).await?;
            begun.notes = Some(notes);
            (transactions, committed) =
                (Some(begun), last.filter(|last| Some(last.term) != memory.distrusted_term));
        } else if fence.id.is_some() && fence.begin().await.is_ok() {
            // The last leader may have left a transaction open, which would hold up consumers.
            fence.id = None;
        }
        let mut publisher = Publisher::new(producer, std::mem::take(&mut memory.precautions));
        topics::protect(&deployment, &mut publisher).await?;

        let mut start = state.progress;
        start.parked = committed.as_ref().map_or(start.parked, |committed| committed.parked_through);
        let for_chores = deployment.duplicate().await?;
        let chores = housekeeping::prepare(
            for_chores,
            lease.clone(),
            &state.slot,
            system.clone(),
            relay.metrics.alarms.clone(),
        )
        .await;
        let mut feed = Feed::new(
            stream,
            system.history,
            start.position,
            catalog,
            &outboxes,
            Fingerprint::stored(&state)?,
        )?
        .guarded(&deployment, &lease, &state.publication);
        let mut backfill = Backfill::new(&deployment, &outboxes, start.backfill..state.backfill_total);
        relay.metrics.backfill_total.set(state.backfill_total as i64);

        let timeline = lease.timeline;
        let mut keeper =
            Keeper::new(deployment, waits.clone(), lease, outboxes.clone(), &state, relay.metrics.clone())?;
        let lot = keeper.load_parked(start.parked).await?;
        if fence.id != state.transactional_id {
            keeper.store_transactional_id(fence.id.as_deref()).await?;
        }
        let is_exactly_once = transactions.is_some();
        let feedback = feed.feedback();
        let parts =
            Parts { outboxes, publisher, fence, transactions, receipts, waits, keeper, feedback, start, lot };
        let mut pipeline = Pipeline::new(relay, parts);
        if let Some(committed) = committed {
            let term = committed.term;
            if !pipeline.catch_up(committed, &mut backfill, &mut feed).await? {
                memory.distrusted_term = Some(term);
                return Err(Error::Transient(
                    "Kafka holds events that this database's log does not, as after a restore; resuming from the checkpoint".into(),
                ));
            }
        }

        relay.metrics.set_role(Role::Leader);
        memory.has_worked = true;
        let chores = AbortOnDropHandle::new(tokio::spawn(chores));
        let outcome = publish(&mut pipeline, is_exactly_once, backfill, &mut feed, &state, chores).await;
        if outcome.is_err() {
            // The first failure is the one to report.
            memory.reservation = timeout(SALVAGE_TIMEOUT, salvage(relay, &mut pipeline)).await.ok().flatten();
        }
        memory.sent = pipeline.last_event().map(|event| (timeline, event.commit_lsn)).or(memory.sent);
        memory.precautions = std::mem::take(pipeline.publisher().precautions());
        drop(pipeline);
        feed.close().await;
        outcome
    }
}

async fn salvage(relay: &Relay, pipeline: &mut Pipeline) -> Option<Reservation> {
    // The lock comes first, so that the checkpoint which the salvage stores proves that we led until then.
    let locked = match pipeline.publisher().is_topics_fault() {
        true => Reservation::lock(relay).await,
        false => None,
    };
    let receipts = pipeline.salvage().await.ok()?;
    Some(Reservation { deployment: locked?, receipts })
}

async fn publish(
    pipeline: &mut Pipeline,
    is_exactly_once: bool,
    mut backfill: Backfill,
    feed: &mut Feed,
    state: &State,
    chores: AbortOnDropHandle<()>,
) -> Result<()> {
    if is_exactly_once {
        // This term's notes count only once it has stored a checkpoint.
        pipeline.settle().await?;
    }
    let mut end = End::Exhausted;
    if state.progress.backfill < state.backfill_total {
        tracing::info!(done = state.progress.backfill, total = state.backfill_total, "backfilling");
        end = pipeline.run(&mut backfill).await?;
    }
    drop(backfill);
    if end == End::Exhausted {
        tracing::info!(slot = state.slot, position = %state.progress.position.lsn, "streaming");
        end = pipeline.run(feed).await?;
    }
    pipeline.settle().await?;
    if end == End::NextPublication {
        // They would reopen the replay window that the switch closes.
        chores.abort();
        let _ = chores.await;
        pipeline.switch_publication().await?;
        tracing::info!("moved to the relay's own publication");
    }
    Ok(())
}
