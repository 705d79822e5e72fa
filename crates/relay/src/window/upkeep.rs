//! The leader's care of the trailing slot: make it, move it on, replace it when it is lost.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use outboxd_checkpoint::history;
use outboxd_connect::{quote_ident, quote_literal};
use outboxd_decoder::Lsn;

use super::{Closed, log_end, trailing_slot};
use crate::slot::{self, Slot};
use crate::{Deployment, Error, Result};

/// Moving a slot reads the log again, so it is done in steps and not continuously.
const STEP: Duration = Duration::from_secs(60);
const STEPS_PER_WINDOW: u32 = 8;
/// Moving a failover slot waits for the standbys in `synchronized_standby_slots`.
const MOVE_TIMEOUT: &str = "5min";

pub(crate) struct Upkeep {
    /// The relay's own slot.
    leading: String,
    last_moved: Option<Instant>,
    has_seen_slot: bool,
}

impl Upkeep {
    pub(crate) fn new(leading: &str) -> Self {
        Self { leading: leading.to_owned(), last_moved: None, has_seen_slot: false }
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
                slot::drop(sql, &name).await?;
            }
            Err(Closed::NotMade) if self.has_seen_slot => {
                tracing::warn!(slot = name, why = "dropped", "the replay window was lost, and starts afresh");
            }
            Err(Closed::NotMade) => {}
            Err(closed) => return Err(Error::Config(closed.to_string())),
        }
        sql.execute("SELECT pg_copy_logical_replication_slot($1, $2, false)", &[&self.leading, &name])
            .await?;
        self.has_seen_slot = true;
        Ok(None)
    }

    pub(crate) async fn tend(&mut self, deployment: &Deployment) -> Result<()> {
        let Some(trailing) = self.ensure_slot(deployment).await? else { return Ok(()) };
        let Some(leading) = Slot::find(&deployment.sql, &self.leading).await? else { return Ok(()) };
        if leading.failover && !trailing.failover && trailing.active_pid.is_none() {
            let alter =
                format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", quote_ident(&deployment.replay_slot()));
            deployment.replication().await?.query(&alter).await?;
        }
        let (Some(from), Some(confirmed)) = (trailing.confirmed, leading.confirmed) else { return Ok(()) };

        let (end, size) = (log_end(&deployment.sql).await?, size_bound(deployment).await?);
        let by_size =
            (end.since(from) > size).then(|| Lsn(end.0 - (size - size / u64::from(STEPS_PER_WINDOW))));
        let step = STEP.min(deployment.config.replay.window / STEPS_PER_WINDOW);
        if by_size.is_none_or(|_| from >= confirmed) && self.last_moved.is_some_and(|at| at.elapsed() < step)
        {
            return Ok(());
        }
        self.last_moved = Some(Instant::now());
        let to = by_size.max(by_age(deployment).await?).unwrap_or_default().min(confirmed).max(from);
        // Also when it stays where it is, which keeps Postgres from taking the slot for abandoned.
        advance(deployment, to).await?;
        if to > from {
            // Postgres frees the log up to the new position only when it reads that far again.
            advance(deployment, to).await?;
        }
        Ok(())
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
