//! Becoming the leader, and making sure that the slot continues the stored position.

use std::time::Duration;

use outboxd_checkpoint::{Lease, State, migrations};
use outboxd_connect::Encoding;
use outboxd_decoder::{Stream, System};
use outboxd_publisher::{Cluster, Producer};
use tokio::time::{sleep, timeout};

use super::{Memory, Reservation, Session};
use crate::exactly_once::report_lost_events;
use crate::guard::{self, Fingerprint};
use crate::keeper::Keeper;
use crate::metrics::Role;
use crate::pipeline::Receipts;
use crate::slot::{self, Slot};
use crate::{Deployment, Error, Outboxes, Relay, Result, delivered, setup};

const STANDBY_POLL: Duration = Duration::from_millis(250);
/// For steps that take moments, unless the link to Postgres has died.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a process may hold the set-up lock without a word, unless it is setting something up.
const LOCK_SILENCE: Duration = Duration::from_secs(15);
const OBJECT_IN_USE: &str = "55006";

impl Session {
    /// Stands by until the slot is free, and takes it. `None` if another process was quicker.
    ///
    /// Kafka comes first, so that a relay which cannot reach it neither creates a slot nor takes one.
    pub(crate) async fn acquire(
        relay: &Relay,
        cluster: &Cluster,
        memory: &mut Memory,
    ) -> Result<Option<Self>> {
        let reservation = memory.reservation.take().filter(|it| !it.deployment.sql.is_closed());
        let is_reserved = reservation.is_some();
        let Reservation { mut deployment, receipts } = match reservation {
            Some(reservation) => reservation,
            None => Reservation {
                deployment: Deployment::connect(relay.config.clone()).await?,
                receipts: Receipts::default(),
            },
        };
        let known = promptly(deployment.state()).await?;
        let id =
            known.as_ref().map_or_else(|| format!("{:016x}", fastrand::u64(..)), |state| state.id.clone());
        let producer = Producer::connect(cluster, None).await?;
        let slot_name = known.map_or_else(|| setup::planned_slot(&deployment).to_owned(), |state| state.slot);
        setup::limit_silence(&deployment, Some(LOCK_SILENCE)).await?;
        stand_by(relay, &deployment, &slot_name, is_reserved, memory).await?;

        match deployment.state().await? {
            Some(state) if state.ready => upgrade(&mut deployment).await?,
            interrupted => {
                setup::limit_silence(&deployment, None).await?;
                setup::first_start(&mut deployment, interrupted, &id).await?;
            }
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
            let encoding = Encoding::of(&deployment.sql).await?;
            slot::ensure_asynchronous(&deployment.sql, &deployment.application_name()).await?;
            let stream = match connection
                .start(&state.slot, &state.publication, state.progress.position.lsn, encoding)
                .await
            {
                Err(error) if error.code() == Some(OBJECT_IN_USE) => return Ok(None),
                stream => stream?,
            };
            setup::unlock(&deployment).await?;
            setup::limit_silence(&deployment, None).await?;
            Keeper::configure(&deployment.sql).await?;
            let lease = Lease {
                name: deployment.name.clone(),
                term: fastrand::i64(1..),
                timeline: system.history.current(),
            };
            let Some(claimed) = lease.claim(&deployment.sql, walsender, &process_name()).await? else {
                return Err(why_it_ended(stream).await);
            };
            // Only now can nobody else move the slot.
            slot::ensure_continuous(
                Slot::find(&deployment.sql, &state.slot).await?.as_ref(),
                &claimed,
                &system,
            )?;
            let follows_itself = memory.term.replace(lease.term) == Some(state.term);
            let receipts = if follows_itself { receipts } else { Receipts::default() };
            let unchanged = claimed.publication == state.publication;
            Ok(unchanged.then_some(Self {
                deployment,
                outboxes,
                producer,
                stream,
                system,
                state: claimed,
                lease,
                follows_itself,
                receipts,
            }))
        })
        .await
    }
}

impl Reservation {
    /// Call while still holding the slot. `None` if the lock cannot be had.
    pub(super) async fn lock(relay: &Relay) -> Option<Deployment> {
        let deployment = Deployment::connect(relay.config.clone()).await.ok()?;
        setup::limit_silence(&deployment, Some(LOCK_SILENCE)).await.ok()?;
        setup::try_lock(&deployment).await.ok()?.then_some(deployment)
    }
}

/// Nobody is streaming, so no older relay of this pipeline can be surprised by it.
async fn upgrade(deployment: &mut Deployment) -> Result<()> {
    if !deployment.is_upgraded().await? {
        migrations::apply(&mut deployment.sql).await.map_err(|error| {
            Error::from(error).context(
                "cannot upgrade schema outboxd (its owner can, with what `outboxd init --print-sql` prints)",
            )
        })?;
        tracing::info!(version = migrations::LATEST, "upgraded schema outboxd");
    }
    Ok(())
}

/// Returns holding the set-up lock, with the slot free a moment ago.
async fn stand_by(
    relay: &Relay,
    deployment: &Deployment,
    slot: &str,
    has_lock: bool,
    memory: &mut Memory,
) -> Result<()> {
    let is_free = async || {
        let in_use = Slot::find(&deployment.sql, slot)
            .await?
            .is_some_and(|slot| slot.usable_here && slot.active_pid.is_some());
        Ok(!in_use && (has_lock || setup::try_lock(deployment).await?))
    };
    while !promptly(is_free()).await? {
        if relay.metrics.role() != Role::Standby && !has_lock {
            // A mistake should show now, not at the takeover.
            let outboxes = Outboxes::resolve(&deployment.sql, &deployment.config).await?;
            if let Some(state) = deployment.state_if_ready().await? {
                setup::tables::Known::load(&deployment.sql, &state, &outboxes).await?;
            }
            relay.metrics.set_role(Role::Standby);
            relay.metrics.set_trouble(None);
            memory.has_worked = true;
            tracing::info!(slot, "standing by");
        }
        sleep(STANDBY_POLL).await;
    }
    Ok(())
}

/// A walsender that fails on the first change has let go of the slot before we could claim the state.
async fn why_it_ended(mut stream: Stream) -> Error {
    loop {
        if let Err(error) = stream.fill().await.and_then(|()| stream.poll_change().map(drop)) {
            return error.into();
        }
    }
}

async fn prepare_tables(deployment: &Deployment, state: &State) -> Result<Outboxes> {
    let Deployment { sql, config, name } = deployment;
    // The set-up lock keeps everyone else out, so the last leader's term still stands.
    let lease = Lease { name: name.clone(), term: state.term, timeline: state.timeline };
    let fingerprint =
        guard::enforce(&Fingerprint::stored(state)?, sql, config, &lease, &state.publication).await?;
    let outboxes = Outboxes::resolve(sql, config).await?;
    for outbox in outboxes.iter() {
        crate::pruning::ensure_possible(sql, outbox).await?;
    }
    if !setup::tables::agree(state, &fingerprint, &outboxes) {
        setup::limit_silence(deployment, None).await?;
        setup::tables::reconcile(deployment, state, &outboxes).await?;
    }
    delivered::start::record(deployment, &outboxes).await?;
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
