//! What the relay has sent: everything before its stored position, less what it parked or dropped.

use std::pin::pin;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::TryStreamExt;
use outboxd_checkpoint::{Position, State};
use tokio::time::sleep;
use tokio_postgres::types::ToSql;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::slot::Slot;
use crate::{Deployment, Error, Event, Result};

pub(super) const POLL: Duration = Duration::from_millis(25);
/// How long a running relay may stand still before those who wait for it give up.
pub(super) const PATIENCE: Duration = Duration::from_secs(45);
/// How long a relay takes to come back after losing a connection.
pub(super) const RECONNECTING: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Withheld {
    Parked,
    Dropped,
}

pub(crate) struct Sent {
    pub(crate) state: State,
    /// By a digest of the position or, for rows of a table, which have none, of the outbox and id.
    withheld: HashMap<u64, Withheld>,
    by_id: bool,
}

impl Sent {
    pub(crate) async fn load(deployment: &Deployment, from_table: bool) -> Result<Self> {
        let state = deployment.ready_state().await?;
        let mut sent = Self { state, withheld: HashMap::default(), by_id: from_table };
        sent.read_withheld(deployment, 0).await?;
        Ok(sent)
    }

    pub(crate) fn until(&self) -> Position {
        self.state.progress.position
    }

    #[inline]
    pub(crate) fn withheld(&self, event: &Event<'_>, id: Option<&[u8]>) -> Option<Withheld> {
        if self.withheld.is_empty() {
            return None;
        }
        let by_position = event.place.position().map(|position| xxh3_64(&position.encode()));
        self.withheld.get(&by_position.unwrap_or_else(|| identity(&event.shape.outbox, id))).copied()
    }

    /// Waits until the relay has dealt with the event at `position`.
    pub(super) async fn await_past(&mut self, deployment: &Deployment, position: Position) -> Result<()> {
        let (known, mut moved_at) = (self.state.progress.parked, Instant::now());
        while self.until() <= position {
            let (before, running) = (self.until(), is_running(deployment, &self.state).await?);
            self.state = deployment.ready_state().await?;
            if self.until() != before {
                moved_at = Instant::now();
            } else if moved_at.elapsed() > if running { PATIENCE } else { RECONNECTING } {
                return Err(Error::Failed(format!(
                    "the relay {}, and has yet to confirm the events from {} on; a replay does not overtake it",
                    if running { "is not advancing" } else { "is not running" },
                    position.lsn
                )));
            } else {
                sleep(POLL).await;
            }
        }
        self.read_withheld(deployment, known).await
    }

    async fn read_withheld(&mut self, deployment: &Deployment, after: i64) -> Result<()> {
        let query = "SELECT outbox, event_id, position, dropped FROM (
                SELECT pipeline, seq, outbox, event_id, position, false AS dropped FROM outboxd.parked
                UNION ALL SELECT pipeline, seq, outbox, event_id, position, true FROM outboxd.dropped) withheld
            WHERE pipeline = $1 AND seq > $2 AND seq <= $3";
        let parameters: [&(dyn ToSql + Sync); 3] = [&deployment.name, &after, &self.state.progress.parked];
        let mut rows = pin!(deployment.sql.query_raw(query, parameters).await?);
        while let Some(row) = rows.try_next().await? {
            let digest = match self.by_id {
                true => Some(identity(row.try_get(0)?, row.try_get(1)?)),
                false => row.try_get::<_, Option<&str>>(2)?.map(|position| xxh3_64(position.as_bytes())),
            };
            let fate = if row.try_get(3)? { Withheld::Dropped } else { Withheld::Parked };
            self.withheld.extend(digest.map(|digest| (digest, fate)));
        }
        Ok(())
    }
}

fn identity(outbox: &str, id: Option<&[u8]>) -> u64 {
    xxh3_64_with_seed(id.unwrap_or_default(), xxh3_64(outbox.as_bytes()))
}

pub(super) async fn is_running(deployment: &Deployment, state: &State) -> Result<bool> {
    Ok(Slot::find(&deployment.sql, &state.slot).await?.is_some_and(|slot| slot.active_pid.is_some()))
}
