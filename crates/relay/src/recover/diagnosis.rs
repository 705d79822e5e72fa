//! Finds what would make `run` stop with a gap, and changes nothing.

use std::time::{Duration, Instant};

use outboxd_checkpoint::State;
use outboxd_decoder::System;
use tokio::time::sleep;

use super::selection;
use crate::guard::{Breach, Fingerprint};
use crate::setup::{self, checks};
use crate::{Deployment, Error, Gap, Outboxes, Result, slot};

/// Longer than Postgres takes to free the slot of a frozen relay.
const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(200);

pub(super) struct Diagnosis {
    pub(super) gap: Gap,
    pub(super) state: State,
    pub(super) system: System,
    pub(super) guards_hold: bool,
}

impl Diagnosis {
    /// `None` if there is no gap. Otherwise it holds the lock, and nobody is streaming.
    pub(super) async fn make(deployment: &Deployment) -> Result<Option<Self>> {
        let Deployment { sql, config, name } = deployment;
        if deployment.state().await?.is_none() {
            checks::ensure_not_moved(deployment).await?;
        }
        let (deadline, mut is_locked) = (Instant::now() + PATIENCE, false);
        loop {
            let (slot, state, system) = slot::survey(deployment).await?;
            let breach = Fingerprint::stored(&state)?.verify(sql, config, &state.publication).await?.err();
            // A recorded breach may have been undone since, as by dropping an unlogged partition.
            let guards_hold = breach.is_none() && state.gap.is_none();
            let breach = breach.map(|(Breach::Silent(reason) | Breach::Columns(reason))| reason);
            let gap = match (slot::ensure_continuous(slot.as_ref(), &state, &system), breach) {
                (Err(gap), None) => Some(gap),
                (Err(gap), Some(_)) => Some(Gap { failover: false, ..gap }),
                (Ok(()), breach) => breach.map(|reason| Gap { reason, failover: false }),
            };

            let holder = slot.filter(|slot| slot.usable_here).and_then(|slot| slot.active_pid);
            match (holder, gap) {
                (Some(_), None) => return Ok(None),
                (None, Some(gap)) if is_locked => return Ok(Some(Self { gap, state, system, guards_hold })),
                (None, None) if is_locked => {
                    return match rehearse(deployment, &state).await {
                        Err(Error::Gap(gap)) => Ok(Some(Self { gap, state, system, guards_hold })),
                        outcome => outcome.map(|()| None),
                    };
                }
                (None, _) => is_locked = setup::try_lock(deployment).await?,
                (Some(_), Some(_)) => {}
            }
            if holder.is_none() && is_locked {
                continue;
            } else if Instant::now() > deadline {
                return Err(Error::Transient(match holder {
                    Some(pid) => format!(
                        "Postgres process {pid} is reading slot {}; stop the program behind it, and try again",
                        state.slot
                    ),
                    None => {
                        format!("another process is setting up or recovering pipeline {name}; let it finish")
                    }
                }));
            }
            sleep(POLL).await;
        }
    }
}

/// Reads what the relay would read next, and confirms nothing. Some gaps show only there.
async fn rehearse(deployment: &Deployment, state: &State) -> Result<()> {
    if !selection::backfill_is_whole(deployment, state).await? {
        return Err(Error::gap("rows of the backfill are missing from outboxd.backfill"));
    }
    let (outboxes, fingerprint) =
        (Outboxes::resolve(&deployment.sql, &deployment.config).await?, Fingerprint::stored(state)?);
    let connection = deployment.replication().await?;
    let (from, flushed) = (state.progress.position, connection.system().flushed);
    let feed = deployment
        .read_log(connection, &state.slot, &state.publication, from, &outboxes, fingerprint)
        .await?;
    feed.read_until(flushed, |_| {}).await
}
