//! Leading: the backfill, then the stream, until something ends the term.

use std::time::Duration;

use outboxd_checkpoint::State;
use outboxd_config::Delivery;
use outboxd_publisher::{Cluster, Publisher};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Memory, Session};
use crate::backfill::Backfill;
use crate::exactly_once::ExactlyOnce;
use crate::guard::Fingerprint;
use crate::keeper::Keeper;
use crate::metrics::Role;
use crate::pipeline::{End, Parts, Pipeline};
use crate::{Error, Feed, Relay, Result, housekeeping, parking};

const SALVAGE_TIMEOUT: Duration = Duration::from_secs(3);

impl Session {
    /// Publishes until the relay is told to stop, or has to start afresh.
    pub(crate) async fn lead(self, relay: &Relay, cluster: &Cluster, memory: &mut Memory) -> Result<()> {
        let Self { deployment, keeper_pid, outboxes, producer, stream, system, state, lease } = self;
        let (exactly_once, committed) = match relay.config.delivery {
            Delivery::AtLeastOnce => (None, None),
            Delivery::ExactlyOnce => {
                let (step, committed) =
                    ExactlyOnce::begin(cluster, &producer, &deployment, &state, &lease, &system).await?;
                (Some(step), committed.filter(|committed| Some(committed.term) != memory.distrusted_term))
            }
        };
        let mut start = state.progress;
        start.parked = committed.as_ref().map_or(start.parked, |committed| committed.parked_through);
        let lot = parking::store::load(&deployment.sql, &deployment.name, start.parked).await?;

        let (for_feed, for_chores) = tokio::try_join!(deployment.duplicate(), deployment.duplicate())?;
        let chores =
            housekeeping::prepare(for_chores, &state.slot, system.clone(), relay.metrics.alarms.clone())
                .await;
        let mut feed = Feed::new(
            stream,
            system.history,
            start.position,
            for_feed.sql,
            &outboxes,
            Fingerprint::stored(&state)?,
        )?
        .guarded(&deployment, &state.publication);
        let mut backfill = Backfill::new(&deployment, &outboxes, start.backfill..state.backfill_total);
        relay.metrics.backfill_total.set(state.backfill_total as i64);
        let timeline = lease.timeline;
        let keeper =
            Keeper::new(deployment, keeper_pid, lease, outboxes.clone(), &state, relay.metrics.clone())?;
        let publisher = Publisher::new(producer, std::mem::take(&mut memory.precautions));
        let is_exactly_once = exactly_once.is_some();
        let parts =
            Parts { outboxes, publisher, exactly_once, keeper, feedback: feed.feedback(), start, lot };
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
            let _ = timeout(SALVAGE_TIMEOUT, pipeline.salvage()).await;
        }
        memory.sent = pipeline.last_event().map(|event| (timeline, event.commit_lsn)).or(memory.sent);
        memory.precautions = std::mem::take(pipeline.publisher().precautions());
        drop(pipeline);
        feed.close().await;
        outcome
    }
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
