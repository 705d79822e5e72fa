//! The leader's care of the trailing slot: make it, move it on, replace it when it is lost.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use outboxd_checkpoint::history;
use outboxd_connect::quote_literal;
use outboxd_decoder::Lsn;

use super::{Closed, log_end, trailing_slot};
use crate::slot::{self, Slot};
use crate::{Deployment, Error, Result};

/// Moving a slot reads the log again, so it is done in steps and not continuously.
const STEP: Duration = Duration::from_secs(60);
const STEPS_PER_WINDOW: u32 = 8;
const LONGEST_REST: Duration = Duration::from_secs(20);
/// Moving a failover slot waits for the standbys in `synchronized_standby_slots`.
const MOVE_TIMEOUT: &str = "5min";

pub(crate) struct Upkeep {
    /// The relay's own slot.
    leading: String,
    last_moved: Option<Instant>,
    /// The least time between moves, so that they take no more than a share of a core.
    rest: Duration,
    has_seen_slot: bool,
}

impl Upkeep {
    pub(crate) fn new(leading: &str) -> Self {
        Self { leading: leading.to_owned(), last_moved: None, rest: Duration::ZERO, has_seen_slot: false }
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
        sql.execute("SELECT pg_copy_logical_replication_slot($1, $2, false)", &[&self.leading, &name])
            .await?;
        self.has_seen_slot = true;
        Ok(())
    }

    pub(crate) async fn tend(&mut self, deployment: &Deployment) -> Result<()> {
        let Some(trailing) = self.ensure_slot(deployment).await? else { return Ok(()) };
        let Some(leading) = Slot::find(&deployment.sql, &self.leading).await? else { return Ok(()) };
        if let Some((from, confirmed)) = trailing.confirmed.zip(leading.confirmed) {
            self.move_on(deployment, from, confirmed).await?;
        }
        if leading.failover && !trailing.failover && trailing.active_pid.is_none() {
            slot::make_failover(deployment, &deployment.replay_slot()).await?;
        }
        Ok(())
    }

    /// The slot stands at `from`, and may not pass `confirmed`.
    async fn move_on(&mut self, deployment: &Deployment, from: Lsn, confirmed: Lsn) -> Result<()> {
        let (end, size) = (log_end(&deployment.sql).await?, size_bound(deployment).await?);
        let step = size / u64::from(STEPS_PER_WINDOW);
        let by_size =
            (end.since(from) > size && confirmed.since(from) > step).then(|| Lsn(end.0 - (size - step)));
        if by_size.is_some_and(|to| to >= confirmed) {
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
        let (to, started) =
            (by_size.max(by_age(deployment).await?).unwrap_or_default().min(confirmed), Instant::now());
        // Also when it stays where it is, which keeps Postgres from taking the slot for abandoned.
        let mut moved = advance(deployment, to.max(from)).await;
        if moved.is_ok() && to > from {
            // Postgres frees the log up to the new position only when it reads that far again.
            moved = advance(deployment, to).await;
        }
        (self.last_moved, self.rest) = (Some(Instant::now()), LONGEST_REST.min(3 * started.elapsed()));
        if moved.is_err() && to.since(from) > size {
            // Better no window than a full disk.
            slot::drop(&deployment.sql, &deployment.replay_slot()).await?;
        }
        moved
    }
}

/// Stays clear of the size at which Postgres would invalidate the slot.
async fn size_bound(deployment: &Deployment) -> Result<u64> {
    let query = "SELECT setting::bigint << 20 FROM pg_settings WHERE name = 'max_slot_wal_keep_size'";
    let limit: i64 = deployment.sql.query_one_scalar(query, &[]).await?;
    Ok(deployment.config.replay.window_size.min(u64::try_from(limit / 2).unwrap_or(u64::MAX)))
}

/// The position of the last checkpoint that is older than the window.
async fn by_age(deployment: &Deployment) -> Result<Option<Lsn>> {
    let now: Timestamp = deployment.sql.query_one_scalar("SELECT now()", &[]).await?;
    let Ok(oldest) = now.checked_sub(deployment.config.replay.window) else { return Ok(None) };
    Ok(history::position_at(&deployment.sql, &deployment.name, oldest).await?)
}

async fn advance(deployment: &Deployment, to: Lsn) -> Result<()> {
    let slot = quote_literal(&deployment.replay_slot());
    let advance = format!(
        "SET LOCAL statement_timeout = '{MOVE_TIMEOUT}'; SELECT pg_replication_slot_advance({slot}, '{to}')"
    );
    Ok(deployment.sql.batch_execute(&advance).await?)
}
