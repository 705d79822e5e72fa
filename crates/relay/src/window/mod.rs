//! The replay window: a second slot that trails the relay's, and so keeps log that was already sent.
//!
//! ```text
//! log  ......|=========== window ===========|----- unsent -----|
//!      trailing slot                  relay's slot          end of log
//! ```
//!
//! Nobody streams from the trailing slot. A replay takes a temporary copy of it. Past the window
//! only the table's rows are left, and [`committed_after`] says which of them may be wanted.

mod recovered;
mod rows;
pub(crate) mod upkeep;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use outboxd_checkpoint::history::{self, Checkpoint};
use outboxd_checkpoint::{State, read_lsn};
use outboxd_decoder::Lsn;
pub(crate) use recovered::Recovered;
pub(crate) use rows::written_since;
pub use rows::{ALL_ROWS, LogPoint, committed_after};
use serde::Serialize;
use tokio_postgres::Client;

use crate::slot::Slot;
use crate::{Deployment, Error, Result};

const MOVE_PATIENCE: Duration = Duration::from_secs(30);

/// How far back a replay from the log reaches.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Window {
    Open(Reach),
    Closed(Closed),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Reach {
    /// The oldest position that `--from-lsn` takes.
    pub from: Lsn,
    /// The oldest time that `--since` takes. `None` until a checkpoint has been stored in the window.
    pub since: Option<Timestamp>,
    /// The window holds every event that the pipeline ever had, so any earlier start is served too.
    pub complete: bool,
    /// The log that the trailing slot keeps on disk.
    pub held_bytes: u64,
}

/// Why there is no window.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, thiserror::Error)]
#[serde(tag = "cause", rename_all = "snake_case")]
pub enum Closed {
    #[error("the replay window is turned off in [replay]")]
    Off,
    #[error("the replay window's slot does not exist; the relay makes it while it runs")]
    NotMade,
    #[error("no replication slot is free for the replay window; raise max_replication_slots")]
    NoFreeSlot,
    #[error("slot {slot} belongs to something else, so there is no replay window; drop it, or change `name`")]
    NameTaken { slot: String },
    #[error(
        "Postgres has invalidated the replay window's slot ({why}); the relay makes a new one while it runs"
    )]
    Lost { why: String },
}

/// Reads only, and needs no replication connection.
pub async fn status(deployment: &Deployment, state: &State) -> Result<Window> {
    let slot = match trailing_slot(deployment).await? {
        Ok(slot) => slot,
        Err(closed) => return Ok(Window::Closed(closed)),
    };
    let Some(from) = slot.confirmed else { return Ok(Window::Closed(Closed::NotMade)) };
    let checkpoints = history::list(&deployment.sql, &deployment.name).await?;
    let held_bytes = log_end(&deployment.sql).await?.since(slot.restart.unwrap_or(from));
    Ok(Window::Open(Reach { held_bytes, ..Reach::new(from, state, &checkpoints) }))
}

impl Reach {
    /// `checkpoints` are newest first.
    pub(crate) fn new(from: Lsn, state: &State, checkpoints: &[Checkpoint]) -> Self {
        let is_ours = |checkpoint: &&Checkpoint| checkpoint.system_id == state.system_id;
        let inside = checkpoints.iter().take_while(is_ours).take_while(|it| it.log_end() >= from);
        let from_the_start =
            checkpoints.last().filter(is_ours).is_some_and(|first| first.position.lsn >= from);
        Self {
            from,
            since: inside.last().map(|checkpoint| checkpoint.stored_at),
            complete: from_the_start && state.backfill_total == 0 && !state.slot_adopted,
            held_bytes: 0,
        }
    }
}

/// The end of the log that a slot can read.
pub(crate) async fn log_end(sql: &Client) -> Result<Lsn> {
    let row = sql.query_typed_one("SELECT pg_current_wal_flush_lsn() AS lsn", &[]).await?;
    Ok(read_lsn(&row, "lsn")?.unwrap_or_default())
}

pub(crate) fn is_off(deployment: &Deployment) -> bool {
    let bounds = &deployment.config.replay;
    bounds.window.is_zero() || bounds.window_size == 0
}

/// Waits for a move of the window that has already begun.
pub(crate) async fn await_rest(deployment: &Deployment) -> Result<()> {
    let asked = Instant::now();
    while let Ok(Slot { active_pid: Some(pid), .. }) = trailing_slot(deployment).await? {
        if asked.elapsed() > MOVE_PATIENCE {
            return Err(Error::Failed(format!(
                "Postgres process {pid} has been moving the replay window for {MOVE_PATIENCE:?}; try again later"
            )));
        }
        tokio::time::sleep(MOVE_PATIENCE / 300).await;
    }
    Ok(())
}

/// Where the window starts, if there is one.
pub(crate) async fn start(deployment: &Deployment) -> Result<Option<Lsn>> {
    Ok(trailing_slot(deployment).await?.ok().and_then(|slot| slot.confirmed))
}

/// The window's slot, with the window's start as its confirmed position.
///
/// The slot itself can stand earlier, because it is a copy of the relay's, which lags behind the stored position.
/// After a switch of publication or a recovery that earlier log cannot be replayed, so those store a floor.
pub(crate) async fn trailing_slot(deployment: &Deployment) -> Result<Result<Slot, Closed>> {
    let (sql, name) = (&deployment.sql, deployment.replay_slot());
    // The JSON form also reads state that no relay has upgraded yet.
    let query = "SELECT EXISTS (SELECT FROM outboxd.pipeline WHERE slot = $1),
        (SELECT count(*) FROM pg_replication_slots) >= current_setting('max_replication_slots')::int,
        (SELECT (to_jsonb(p) ->> 'window_floor')::pg_lsn FROM outboxd.pipeline p WHERE name = $2) AS floor";
    let row = sql.query_one(query, &[&name, &deployment.name]).await?;
    let (is_a_pipelines, none_free): (bool, bool) = (row.try_get(0)?, row.try_get(1)?);
    let floor = read_lsn(&row, "floor")?.unwrap_or_default();
    Ok(match Slot::find(sql, &name).await? {
        Some(slot) if is_a_pipelines || !slot.usable_here => Err(Closed::NameTaken { slot: name }),
        _ if is_off(deployment) => Err(Closed::Off),
        Some(Slot { lost: Some(why), .. }) => Err(Closed::Lost { why }),
        Some(slot) => Ok(Slot { confirmed: slot.confirmed.map(|at| at.max(floor)), ..slot }),
        None if none_free => Err(Closed::NoFreeSlot),
        None => Err(Closed::NotMade),
    })
}
