//! The leader's care of the trailing slot: make it, move it on, replace it when it is lost.
//!
//! The slot never moves past the start of a replay that holds topics, whatever the window's age and size, because
//! those topics may have been emptied for it. Only `max_slot_wal_keep_size` bounds the log then, so an alarm is
//! raised as soon as the window outgrows its size, which is at most half of that limit.

use std::time::{Duration, Instant};

use outboxd_base::{Error, Result};
use outboxd_checkpoint::{Hold, Lease, Recovered};
use outboxd_decoder::Lsn;
use outboxd_engine::Slot;
use outboxd_engine::alarms::{Alarms, Cause};
use outboxd_source::slot::{self, log_end};

use super::{Closed, trailing_slot};
use crate::Deployment;

/// Moving a slot reads the log again, so it is done in steps and not continuously.
const STEP: Duration = Duration::from_secs(60);
const STEPS_PER_WINDOW: u32 = 8;
const LONGEST_REST: Duration = Duration::from_secs(20);
#[derive(Default)]
pub(crate) struct Upkeep {
    /// The relay's own slot.
    leading: String,
    last_moved: Option<Instant>,
    /// The least time between moves, so that they take no more than a share of a core.
    rest: Duration,
    has_seen_slot: bool,
    alarms: Alarms,
}

impl Upkeep {
    pub(crate) fn new(leading: &str, alarms: Alarms) -> Self {
        Self { leading: leading.to_owned(), alarms, ..Self::default() }
    }

    /// Makes the slot exist, or not, as configured. `None` if there is none to move on.
    pub(crate) async fn ensure_slot(&mut self, deployment: &Deployment) -> Result<Option<Slot>> {
        let (sql, name) = (&deployment.sql, deployment.replay_slot());
        match trailing_slot(deployment).await? {
            Ok(slot) => {
                self.has_seen_slot = true;
                return Ok(Some(slot));
            }
            Err(Closed::Off) => return slot::drop(sql, &name).await.map(|()| None),
            Err(Closed::NameTaken { .. }) if super::is_off(deployment) => return Ok(None),
            Err(Closed::Lost { why }) => {
                tracing::warn!(slot = name, why, "the replay window was lost, and starts afresh");
            }
            Err(Closed::NotMade) if self.has_seen_slot => {
                tracing::warn!(slot = name, why = "dropped", "the replay window was lost, and starts afresh");
            }
            Err(Closed::NotMade) => {}
            Err(closed) => return Err(Error::Config(closed.to_string())),
        }
        self.start_afresh(deployment).await.map(|()| None)
    }

    /// Makes the slot stand where the relay's does, without reading any log.
    async fn start_afresh(&mut self, deployment: &Deployment) -> Result<()> {
        let (sql, name) = (&deployment.sql, deployment.replay_slot());
        slot::drop(sql, &name).await?;
        slot::copy(sql, &self.leading, &name).await?;
        self.has_seen_slot = true;
        Ok(())
    }

    pub(crate) async fn tend(&mut self, deployment: &Deployment, lease: &Lease) -> Result<()> {
        let holds = super::holds(deployment).await?;
        self.alarms.set(Cause::ReplayWindow, "holds", danger_to(deployment, &holds).await?);
        let trailing = self.ensure_slot(deployment).await;
        if let Some(Recovered { kept: Some(_), position, .. }) = deployment.store().column("recovery").await?
            && super::start(deployment).await? != Some(position)
        {
            lease.expire_recovered_rows(&deployment.sql).await?;
        }
        let Some(trailing) = trailing? else { return Ok(()) };
        let Some(leading) = slot::find(&deployment.sql, &self.leading).await? else { return Ok(()) };
        if let Some((from, confirmed)) = trailing.confirmed.zip(leading.confirmed) {
            self.move_on(deployment, from, confirmed).await?;
        }
        if leading.failover && !trailing.failover && trailing.active_pid.is_none() {
            slot::make_failover(&deployment.sql, &deployment.replay_slot(), &deployment.application_name())
                .await?;
        }
        Ok(())
    }

    /// The slot stands at `from`, and may not pass `confirmed`.
    async fn move_on(&mut self, deployment: &Deployment, from: Lsn, confirmed: Lsn) -> Result<()> {
        let (end, size) = (log_end(&deployment.sql).await?, size_bound(deployment).await?);
        let step = size / u64::from(STEPS_PER_WINDOW);
        let by_size =
            (end.since(from) > size && confirmed.since(from) > step).then(|| Lsn(end.0 - (size - step)));
        let by_age = by_age(deployment).await?;
        // Read last, so that a hold which comes later finds the slot already moving, and waits to see where it ends.
        let held = earliest_start(&super::holds(deployment).await?);
        let by_size = by_size.filter(|_| held.is_none_or(|held| held > from));
        if held.is_none() && by_size.is_some_and(|to| to >= confirmed) {
            tracing::debug!("the backlog alone fills the replay window, so it keeps nothing that was sent");
            // Moving the slot there would read the backlog again.
            return self.start_afresh(deployment).await;
        }
        let pause = match by_size {
            Some(_) => self.rest,
            None => STEP.min(deployment.config.replay.window / STEPS_PER_WINDOW),
        };
        if self.last_moved.is_some_and(|at| at.elapsed() < pause) {
            return Ok(());
        }
        let furthest = held.map_or(confirmed, |held| held.min(confirmed));
        let (to, started) = (by_size.max(by_age).unwrap_or_default().min(furthest), Instant::now());
        let name = deployment.replay_slot();
        // Also when it stays where it is, which keeps Postgres from taking the slot for abandoned.
        let mut moved = slot::advance(&deployment.sql, &name, to.max(from)).await;
        if moved.is_ok() && to > from {
            // Postgres frees the log up to the new position only when it reads that far again.
            moved = slot::advance(&deployment.sql, &name, to).await;
        }
        (self.last_moved, self.rest) = (Some(Instant::now()), LONGEST_REST.min(3 * started.elapsed()));
        if moved.is_err() && held.is_none() && to.since(from) > size {
            // Better no window than a full disk.
            slot::drop(&deployment.sql, &name).await?;
        }
        moved
    }
}

fn earliest_start(holds: &[Hold]) -> Option<Lsn> {
    holds.iter().filter_map(Hold::start).map(|start| start.position.lsn).min()
}

/// The alarm for holds that keep more log than the window may, or whose log is gone.
async fn danger_to(deployment: &Deployment, holds: &[Hold]) -> Result<Option<String>> {
    if holds.iter().any(|hold| hold.has_lost_start) {
        let lost = "the replay window has lost the start of a replay that holds topics; `outboxd status` says how to end it";
        return Ok(Some(lost.to_owned()));
    }
    let Some(start) = earliest_start(holds) else { return Ok(None) };
    let Ok(Slot { restart, .. }) = trailing_slot(deployment).await? else { return Ok(None) };
    // Postgres measures from the oldest log that the slot needs, which a long transaction holds back.
    let kept = log_end(&deployment.sql).await?.since(restart.unwrap_or(start));
    if kept <= size_bound(deployment).await? {
        return Ok(None);
    }
    let outcome = match keep_limit(deployment).await? {
        Some(limit) => format!("At {} MiB (max_slot_wal_keep_size) Postgres removes that start", limit >> 20),
        None => "max_slot_wal_keep_size is not set, so that can fill the disk".to_owned(),
    };
    Ok(Some(format!(
        "the replay window has outgrown its size to keep {start}, the start of a replay that holds topics. {outcome}. \
         Complete the replay with the command that `outboxd status` shows, or run `outboxd replay --release`"
    )))
}

/// Stays clear of the size at which Postgres would invalidate the slot.
async fn size_bound(deployment: &Deployment) -> Result<u64> {
    let half_the_limit = keep_limit(deployment).await?.map_or(u64::MAX, |limit| limit / 2);
    Ok(deployment.config.replay.window_size.min(half_the_limit))
}

/// `max_slot_wal_keep_size` in bytes, if it is set.
async fn keep_limit(deployment: &Deployment) -> Result<Option<u64>> {
    let query = "SELECT setting::bigint << 20 FROM pg_settings WHERE name = 'max_slot_wal_keep_size'";
    Ok(deployment.sql.query_one_scalar::<i64, _>(query, &[]).await?.try_into().ok())
}

/// The position of the last checkpoint that is older than the window.
async fn by_age(deployment: &Deployment) -> Result<Option<Lsn>> {
    let Ok(oldest) = deployment.now().await?.checked_sub(deployment.config.replay.window) else {
        return Ok(None);
    };
    deployment.store().position_at(oldest).await
}
