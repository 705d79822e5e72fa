//! One term of leadership: wait for the slot, take it, publish, and let go.

use std::time::Duration;

use outboxd_checkpoint::{Lease, State, migrations};
use outboxd_config::Delivery;
use outboxd_decoder::{Lsn, Stream, System};
use outboxd_publisher::{Cluster, Precautions, Producer, Publisher};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::backfill::Backfill;
use crate::exactly_once::{ExactlyOnce, kafka_name, report_lost_events};
use crate::guard::{self, Fingerprint};
use crate::keeper::Keeper;
use crate::metrics::Role;
use crate::pipeline::{End, Parts, Pipeline};
use crate::slot::{self, Slot};
use crate::{Deployment, Error, Feed, Outboxes, Relay, Result, housekeeping, parking, setup};

const STANDBY_POLL: Duration = Duration::from_millis(250);
/// For steps that take moments, unless the link to Postgres has died.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);
const SALVAGE_TIMEOUT: Duration = Duration::from_secs(3);
const OBJECT_IN_USE: &str = "55006";

/// What one session passes to the next.
#[derive(Default)]
pub(crate) struct Memory {
    /// A session has led or stood by, so the configuration has worked.
    pub(crate) has_worked: bool,
    precautions: Precautions,
    /// The term whose position in Kafka proved not to belong to this log.
    distrusted_term: Option<i64>,
    /// The timeline and position that the last session's events reached.
    sent: Option<(u32, Lsn)>,
}

/// A session that holds the slot and the lease.
pub(crate) struct Session {
    deployment: Deployment,
    keeper_pid: i32,
    outboxes: Outboxes,
    producer: Producer,
    stream: Stream,
    system: System,
    state: State,
    lease: Lease,
}

impl Session {
    /// Stands by until the slot is free, and takes it. `None` if another process was quicker.
    ///
    /// Kafka comes first, so that a relay which cannot reach it neither creates a slot nor takes one.
    pub(crate) async fn acquire(
        relay: &Relay,
        cluster: &Cluster,
        memory: &mut Memory,
    ) -> Result<Option<Self>> {
        let mut deployment = Deployment::connect(relay.config.clone()).await?;
        let known = promptly(deployment.state()).await?;
        let id =
            known.as_ref().map_or_else(|| format!("{:016x}", fastrand::u64(..)), |state| state.id.clone());
        let transactional_id =
            (relay.config.delivery == Delivery::ExactlyOnce).then(|| kafka_name(&deployment.name, &id));
        let producer = Producer::connect(cluster, transactional_id.as_deref()).await?;

        let slot_name = known.map_or_else(|| setup::planned_slot(&deployment).to_owned(), |state| state.slot);
        stand_by(relay, &deployment, &slot_name, memory).await?;
        match deployment.state().await? {
            Some(state) if state.ready => {
                if migrations::version(&deployment.sql).await? < migrations::LATEST {
                    migrations::apply(&mut deployment.sql).await?;
                }
            }
            interrupted => setup::first_start(&mut deployment, interrupted, &id).await?,
        }

        let slot = Slot::find(&deployment.sql, &slot_name).await?;
        let state = deployment.ready_state().await?;
        if state.id != id || state.slot != slot_name {
            return Ok(None);
        }
        let connection = promptly(deployment.replication()).await?;
        let (system, walsender) = (connection.system().clone(), connection.pid());
        report_failover(&state, &system, memory);
        slot::ensure_continuous(slot.as_ref(), &state, &system)?;
        let outboxes = prepare_tables(&deployment, &state).await?;

        promptly(async {
            slot::ensure_asynchronous(&deployment.sql, &deployment.application_name()).await?;
            let stream =
                match connection.start(&state.slot, &state.publication, state.progress.position.lsn).await {
                    Err(error) if error.code() == Some(OBJECT_IN_USE) => return Ok(None),
                    stream => stream?,
                };
            setup::unlock(&deployment).await?;
            let keeper_pid = Keeper::configure(&deployment.sql).await?;
            let lease = Lease {
                name: deployment.name.clone(),
                term: fastrand::i64(1..),
                timeline: system.history.current(),
            };
            let Some(claimed) = lease.claim(&deployment.sql, walsender, &process_name()).await? else {
                return Ok(None);
            };
            // Only now can nobody else move the slot.
            slot::ensure_continuous(
                Slot::find(&deployment.sql, &state.slot).await?.as_ref(),
                &claimed,
                &system,
            )?;
            let unchanged = claimed.publication == state.publication;
            Ok(unchanged.then_some(Self {
                deployment,
                keeper_pid,
                outboxes,
                producer,
                stream,
                system,
                state: claimed,
                lease,
            }))
        })
        .await
    }

    /// Publishes until the relay is told to stop, or has to start afresh.
    pub(crate) async fn lead(self, relay: &Relay, cluster: &Cluster, memory: &mut Memory) -> Result<()> {
        let Self { deployment, keeper_pid, outboxes, producer, stream, system, state, lease } = self;
        let (exactly_once, committed) = match relay.config.delivery {
            Delivery::AtLeastOnce => (None, None),
            Delivery::ExactlyOnce => {
                let (step, committed) =
                    ExactlyOnce::begin(cluster, &producer, &deployment, (&state, &lease, &system)).await?;
                (Some(step), committed.filter(|committed| Some(committed.term) != memory.distrusted_term))
            }
        };
        let mut start = state.progress;
        start.parked = committed.as_ref().map_or(start.parked, |committed| committed.parked_through);
        let lot = parking::store::load(&deployment.sql, &deployment.name, start.parked).await?;

        let fingerprint = Fingerprint::stored(&state)?;
        let (for_feed, for_chores) = tokio::try_join!(deployment.duplicate(), deployment.duplicate())?;
        let chores = housekeeping::prepare(for_chores, &state.slot, system.clone()).await;
        let mut feed =
            Feed::new(stream, system.history, start.position, for_feed.sql, &outboxes, fingerprint.clone())?
                .guarded(&deployment, &state.publication);
        let mut backfill = Backfill::new(&deployment, &outboxes, start.backfill..state.backfill_total);
        relay.metrics.backfill_total.set(state.backfill_total as i64);
        let timeline = lease.timeline;
        let watched = (state.publication, fingerprint);
        let keeper =
            Keeper::new((deployment, keeper_pid), lease, outboxes.clone(), watched, relay.metrics.clone());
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
        let _chores = AbortOnDropHandle::new(tokio::spawn(chores));

        let publish = async {
            if is_exactly_once {
                // This term's notes count only once it has stored a checkpoint.
                pipeline.settle().await?;
            }
            let mut end = End::Exhausted;
            if start.backfill < state.backfill_total {
                tracing::info!(done = start.backfill, total = state.backfill_total, "backfilling");
                end = pipeline.run(&mut backfill).await?;
            }
            drop(backfill);
            if end == End::Exhausted {
                tracing::info!(slot = state.slot, position = %start.position.lsn, "streaming");
                end = pipeline.run(&mut feed).await?;
            }
            pipeline.settle().await?;
            if end == End::NextPublication {
                pipeline.switch_publication().await?;
                tracing::info!("moved to the relay's own publication");
            }
            Ok(())
        };
        let outcome: Result<()> = publish.await;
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

/// Returns holding the set-up lock, with the slot free a moment ago.
async fn stand_by(relay: &Relay, deployment: &Deployment, slot: &str, memory: &mut Memory) -> Result<()> {
    let is_free = async || {
        let in_use = Slot::find(&deployment.sql, slot)
            .await?
            .is_some_and(|slot| slot.usable_here && slot.active_pid.is_some());
        Ok(!in_use && setup::try_lock(deployment).await?)
    };
    while !promptly(is_free()).await? {
        if relay.metrics.role() != Role::Standby {
            // A mistake should show now, not at the takeover.
            Outboxes::resolve(&deployment.sql, &deployment.config).await?;
            relay.metrics.set_role(Role::Standby);
            relay.metrics.set_trouble(None);
            memory.has_worked = true;
            tracing::info!(slot, "standing by");
        }
        sleep(STANDBY_POLL).await;
    }
    Ok(())
}

async fn prepare_tables(deployment: &Deployment, state: &State) -> Result<Outboxes> {
    let Deployment { sql, config, name } = deployment;
    let fingerprint =
        guard::enforce(&Fingerprint::stored(state)?, sql, config, name, &state.publication).await?;
    let outboxes = Outboxes::resolve(sql, config).await?;
    for outbox in outboxes.iter() {
        crate::marking::ensure_possible(sql, outbox).await?;
        crate::pruning::ensure_possible(sql, outbox).await?;
    }
    if !setup::tables::agree(&fingerprint, &outboxes) {
        setup::tables::reconcile(deployment, state, &outboxes).await?;
    }
    Ok(outboxes)
}

fn report_failover(state: &State, system: &System, memory: &mut Memory) {
    let timeline = system.history.current();
    let shared_until = |ancestor| system.history.shared_until(ancestor).filter(|_| ancestor != timeline);
    match memory
        .sent
        .take_if(|(sent_on, _)| *sent_on != timeline)
        .and_then(|(on, lsn)| Some((lsn, shared_until(on)?)))
    {
        Some((sent, shared)) if sent >= shared => report_lost_events(sent, shared),
        _ => {
            if let Some(switch_point) = shared_until(state.timeline) {
                tracing::warn!(
                    timeline,
                    %switch_point,
                    "Postgres has failed over; any record of the old timeline past the switch point is one that the database has lost"
                );
            }
        }
    }
}

async fn promptly<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Error::Transient(format!("Postgres did not answer within {STEP_TIMEOUT:?}"));
    timeout(STEP_TIMEOUT, step).await.map_err(silent)?
}

fn process_name() -> String {
    let host = std::env::var("HOSTNAME")
        .or_else(|_| std::fs::read_to_string("/proc/sys/kernel/hostname"))
        .unwrap_or_default();
    format!("{}:{}", host.trim(), std::process::id())
}
