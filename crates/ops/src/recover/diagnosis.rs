//! Finds what would make `run` stop with a gap, and changes nothing.

use std::time::Duration;

use outboxd_base::{Error, Gap, Result, poll_until};
use outboxd_decoder::System;
use outboxd_engine::{Log, State};
use outboxd_relay::Deployment;
use outboxd_relay::setup::checks;
use outboxd_source::guard::{Breach, Fingerprint};
use outboxd_source::{Feed, Visit};

use crate::survey;

/// Longer than Postgres takes to free the slot of a frozen relay.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Diagnosis {
    pub(super) gap: Gap,
    pub(super) state: State,
    pub(super) system: System,
    pub(super) guards_hold: bool,
}

impl Diagnosis {
    /// `None` if there is no gap. Otherwise it holds the lock, and nobody is streaming.
    pub(super) async fn make(deployment: &Deployment) -> Result<Option<Self>> {
        if deployment.store().state().await?.is_none() {
            checks::ensure_not_moved(deployment).await?;
        }
        let (mut is_locked, mut obstacle) = (false, String::new());
        let look = async || {
            let (slot, state, system) = survey::read(deployment).await?;
            let stored = Fingerprint::stored(&state)?;
            let breach = stored.verify(&deployment.sql, &deployment.config, &state.publication).await?.err();
            // A recorded breach may have been undone since, as by dropping an unlogged partition.
            let guards_hold = breach.is_none() && state.gap.is_none();
            let gap = match (state.ensure_continuous(slot.as_ref(), &system), breach.map(Breach::reason)) {
                (Err(gap), breach) => Some(Gap { failover: gap.failover && breach.is_none(), ..gap }),
                (Ok(()), breach) => breach.map(|reason| Gap { reason, failover: false }),
            };
            let gap = match (slot.filter(|slot| slot.usable_here).and_then(|slot| slot.active_pid), gap) {
                (Some(_), None) => None,
                (Some(pid), Some(_)) => {
                    obstacle = format!(
                        "Postgres process {pid} is reading slot {}; stop the program behind it, and try again",
                        state.slot
                    );
                    return Ok(None);
                }
                // What was read without the lock may be out of date once we have it.
                (None, _) if !is_locked => {
                    is_locked = deployment.store().try_lock().await?;
                    obstacle = format!(
                        "another process is setting up or recovering pipeline {}; let it finish",
                        state.name
                    );
                    return Ok(None);
                }
                (None, Some(gap)) => Some(gap),
                (None, None) => match rehearse(deployment, &state).await {
                    Err(Error::Gap(gap)) => Some(gap),
                    outcome => outcome.map(|()| None)?,
                },
            };
            Ok(Some(gap.map(|gap| Self { gap, state, system, guards_hold })))
        };
        poll_until(PATIENCE, look).await?.ok_or(Error::Transient(obstacle))
    }
}

/// Reads what the relay would read next, and confirms nothing. Some gaps show only there.
async fn rehearse(deployment: &Deployment, state: &State) -> Result<()> {
    if !deployment.store().backfill_is_whole(state).await? {
        return Err(Error::gap("rows of the backfill are missing from outboxd.backfill"));
    }
    let (outboxes, connection) = (deployment.outboxes().await?, deployment.replication().await?);
    let (names, from, end) =
        ((&*state.slot, &*state.publication), state.progress.position, connection.system().flushed);
    let mut feed =
        Feed::open(&deployment.sql, connection, names, from, &outboxes, Fingerprint::stored(state)?)
            .await?
            .until(end);
    let outcome = feed.for_each(async |_| Ok(())).await;
    feed.close().await;
    outcome
}
