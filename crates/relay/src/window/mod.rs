//! The replay window: a second slot that trails the relay's, and so keeps log that was already sent.
//!
//! ```text
//! log  ......|=========== window ===========|----- unsent -----|
//!      trailing slot                  relay's slot          end of log
//! ```
//!
//! Nobody streams from the trailing slot. A replay takes a temporary copy of it. Past the window
//! only the table's rows are left, and [`committed_after`] says which of them may be wanted.

mod rows;
pub(crate) mod upkeep;

use std::time::Duration;

use jiff::Timestamp;
use outboxd_base::{Error, Result, poll_until};
use outboxd_checkpoint::{Checkpoint, Hold};
use outboxd_decoder::Lsn;
use outboxd_engine::{Slot, State};
use outboxd_source::slot;
pub(crate) use rows::written_since;
pub use rows::{ALL_ROWS, LogPoint, committed_after};
use serde::Serialize;

use crate::Deployment;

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
    let checkpoints = deployment.store().history().await?;
    let held_bytes = slot::log_end(&deployment.sql).await?.since(slot.restart.unwrap_or(from));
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

pub fn is_off(deployment: &Deployment) -> bool {
    let bounds = &deployment.config.replay;
    bounds.window.is_zero() || bounds.window_size == 0
}

/// Waits for a move of the window that has already begun.
pub async fn await_rest(deployment: &Deployment) -> Result<()> {
    let mut mover = 0;
    let is_at_rest = async || {
        let active = trailing_slot(deployment).await?.ok().and_then(|slot| slot.active_pid);
        Ok(active.inspect(|pid| mover = *pid).is_none().then_some(()))
    };
    poll_until(MOVE_PATIENCE, is_at_rest).await?.ok_or_else(|| {
        Error::Failed(format!("Postgres process {mover} has been moving the replay window for {MOVE_PATIENCE:?}; try again later"))
    })
}

/// The holds on at least one topic, oldest first, each knowing whether the window still has its start.
pub async fn holds(deployment: &Deployment) -> Result<Vec<Hold>> {
    let mut holds = deployment.store().holds().await?;
    holds.retain(|hold| hold.topics.as_ref().is_none_or(|topics| !topics.is_empty()));
    for hold in &mut holds {
        if let Some(needed) = hold.start() {
            hold.has_lost_start = start(deployment).await?.is_none_or(|window| window > needed.position.lsn);
        }
    }
    Ok(holds)
}

/// Where the window starts, if there is one.
pub(crate) async fn start(deployment: &Deployment) -> Result<Option<Lsn>> {
    Ok(trailing_slot(deployment).await?.ok().and_then(|slot| slot.confirmed))
}

/// The window's slot, with the window's start as its confirmed position.
///
/// The slot itself can stand earlier, because it is a copy of the relay's, which lags behind the stored position.
/// After a switch of publication or a recovery that earlier log cannot be replayed, so those store a floor.
pub async fn trailing_slot(deployment: &Deployment) -> Result<Result<Slot, Closed>> {
    let (sql, name) = (&deployment.sql, deployment.replay_slot());
    let floor = deployment.store().column("window_floor").await?.unwrap_or_default();
    let none_free =
        "SELECT count(*) >= current_setting('max_replication_slots')::int FROM pg_replication_slots";
    Ok(match slot::find(sql, &name).await? {
        Some(slot) if !slot.usable_here || deployment.store().is_a_pipelines(&name).await? => {
            Err(Closed::NameTaken { slot: name })
        }
        _ if is_off(deployment) => Err(Closed::Off),
        Some(Slot { lost: Some(why), .. }) => Err(Closed::Lost { why }),
        Some(slot) => Ok(Slot { confirmed: slot.confirmed.map(|at| at.max(floor)), ..slot }),
        None if sql.query_one_scalar(none_free, &[]).await? => Err(Closed::NoFreeSlot),
        None => Err(Closed::NotMade),
    })
}
